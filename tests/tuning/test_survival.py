"""The cache among ranks, kills, and file systems that really refuse."""

import builtins
import itertools
import os
import random
import resource
import signal
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.tuning.fake_op import B, C
from tests.tuning.samples import WINNERS, snapshot
from tests.tuning.test_cache import SAMPLE_ENTRY, SAMPLE_IDENTITY
from tests.tuning.test_processes import PATIENCE, answers, context, exit_code
from torch_tunedops._settings import settings
from torch_tunedops.tuning import cache, inventory, transfer
from torch_tunedops.tuning.contract import NATIVE

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

NOBODY = 65534


def test_32_processes_on_one_cold_key_make_one_search(op, fork):
    op.hooks["trial"] = lambda: time.sleep(0.5)
    results = answers(fork, 32, lambda: (*op.choice(), op.searches))
    assert Counter(results) == {(B, "search", 1): 1, (B, "cache", 0): 31}


def test_four_ranks_agree_on_one_winner_with_no_collective(op, fork, tmp_path, monkeypatch):
    """Each rank's clock favours another config. They meet the keys in different orders, and one key is rank 0's own."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = context.Value("i", 0)

    def work():
        with ranks.get_lock():
            rank, ranks.value = ranks.value, ranks.value + 1
        store = dist.FileStore(str(tmp_path / "store"), 4)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=timedelta(seconds=PATIENCE))
        op.microseconds[(B, C)[rank % 2]] = 10
        op.hooks["trial"] = lambda: time.sleep(0.1)
        count = dist.group.WORLD._get_sequence_number_for_group
        dist.barrier()
        before = count()
        winners = {length: op.choice(length)[0] for length in ([8, 100, 1000], [100, 8])[rank > 0]}
        during = count() - before
        dist.barrier()
        assert count() > before + during  # So the counter would have shown a collective.
        dist.destroy_process_group()
        return (winners[8], winners[100]), during, op.searches

    winners, collectives, searches = zip(*answers(fork, 4, work), strict=True)
    assert (len(set(winners)), collectives, sum(searches)) == (1, (0,) * 4, 3)


def test_200_kills_lose_no_finished_entry(op, fork, cache_dir):
    """A victim searches new keys and rewrites one old entry, and reports each key once its call has returned."""
    op()  # Whatever is imported on first use is then imported once.
    cache.write(cache_dir, SAMPLE_IDENTITY, SAMPLE_ENTRY)
    chance, finished = random.Random(0), set()

    def victim(life, pipe):
        for number in itertools.count():
            op.fingerprint = f"{life}-{number}"
            op.dispatcher.forget()
            op()
            os.write(pipe, b".")
            cache.write(cache_dir, SAMPLE_IDENTITY, SAMPLE_ENTRY)

    for life in range(200):
        reader, writer = os.pipe()
        process = fork(lambda life=life, writer=writer: victim(life, writer))
        os.close(writer)
        with open(reader, "rb") as reports:
            assert reports.read(1)
            time.sleep(chance.uniform(0, 0.008))
            process.kill()
            done = 1 + len(reports.read())
        assert exit_code(process) == -signal.SIGKILL
        finished |= {f"{life}-{number}" for number in range(done)}
        assert cache.read(cache_dir, SAMPLE_IDENTITY) == SAMPLE_ENTRY
        op.fingerprint = f"{life}-{done}"  # The key that it died on is not left locked.
        op.dispatcher.forget()
        assert op.choice()[0] == B

    found = inventory.scan(cache_dir)
    assert not found.damaged
    assert finished <= {identity.fingerprint for identity, entry in found.entries if entry.config == B}


def choices_and_warnings(op, lengths):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        choices = [op.choice(length) for length in lengths]
    return choices, [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


def limit_files_to(size):
    """As on a full disk, a write then stores some of its bytes and fails."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_disk_that_fills_mid_write_costs_one_warning_and_leaves_no_scraps(op, fork, cache_dir):
    op(8)
    op.dispatcher.forget()
    ((choices, messages),) = answers(fork, 1, lambda: (limit_files_to(100), choices_and_warnings(op, [8, 99, 200]))[1])
    assert choices == [(B, "cache"), (B, "search"), (B, "search")]
    assert len(messages) == 1 and "cannot save winners" in messages[0]
    assert [path.suffix for path, data in snapshot(cache_dir).items() if data] == [".json"]


def test_a_disk_that_fills_during_an_import_changes_no_entry(fork, cache_dir):
    first, second, (identity, entry) = transfer.decode(WINNERS.read_bytes())
    cache.write(cache_dir, first[0], replace(first[1], microseconds=1.0))
    before = snapshot(cache_dir)

    def attempt():
        limit_files_to(1000)
        try:
            transfer.install(cache_dir, [first, second, (replace(identity, gpu="long" * 500), entry)])
        except OSError as error:
            return error.strerror

    assert answers(fork, 1, attempt) == ["File too large"]
    assert snapshot(cache_dir) == before


def test_a_read_only_cache_serves_and_costs_one_warning(op, fork):
    def serve():
        if os.getuid() == 0:  # Permissions do not bind root.
            os.setuid(NOBODY)
        return choices_and_warnings(op, [8, 100, 200, 100])

    # Not `tmp_path`, which no other user may enter.
    with tempfile.TemporaryDirectory() as folder, settings(cache_dir=folder):
        op(8)
        op.dispatcher.forget()
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        ((choices, messages),) = answers(fork, 1, serve)
    assert choices == [(B, "cache"), (B, "search"), (B, "search"), (B, "cache")]
    assert len(messages) == 1 and "PermissionError" in messages[0]


@pytest.mark.parametrize("suffix", [".lock", ".json"])
@pytest.mark.parametrize("kind", ["pipe", "link", "folder"])
@pytest.mark.filterwarnings("ignore:.*cannot save winners")
def test_a_strange_file_in_our_place_blocks_nothing_and_is_not_written_through(op, fork, tmp_path, kind, suffix):
    op()
    (entry,) = (tmp_path / "cache").rglob("*.json")
    entry.unlink()
    path, outside = entry.with_suffix(suffix), tmp_path / "outside"
    path.unlink(missing_ok=True)
    outside.write_text("precious")
    {"pipe": os.mkfifo, "folder": os.mkdir, "link": lambda path: path.symlink_to(outside)}[kind](path)
    op.dispatcher.forget()
    assert answers(fork, 1, op.choice) == [(B, "search")]
    assert op.choice() == (B, "search" if (kind, suffix) == ("folder", ".json") else "cache")
    assert outside.read_text() == "precious"


def test_200_lengths_from_1k_to_64k_cost_a_search_for_each_doubling(op):
    for step in range(200):
        op(round(1024 * 64 ** (step / 199)))
    assert op.searches == 7
    assert len(op.seen("compile")) == 7 * len(op.microseconds.keys() - {NATIVE})


def test_a_lookup_makes_the_same_few_file_operations_in_a_cache_of_any_size(op, cache_dir, monkeypatch):
    def operations():
        seen = []

        def spy(name, real):
            return lambda *args, **kwargs: seen.append(name) or real(*args, **kwargs)

        op.dispatcher.forget()
        with settings(tune="off"), monkeypatch.context() as patch:
            patch.setattr(builtins, "open", spy("open", builtins.open))
            for name in ("stat", "lstat", "listdir", "scandir"):
                patch.setattr(os, name, spy(name, getattr(os, name)))
            assert [op(8).source, op(100).source] == ["cache", "default"]
        return seen

    op(8)
    operations()  # The first miss also looks for the table.
    counts = []
    for size in (100, 2000):
        for number in range(size):
            cache.write(cache_dir, replace(SAMPLE_IDENTITY, op="fake", processors=number), SAMPLE_ENTRY)
        counts.append(operations())
    assert counts == [["open", "open"]] * 2
