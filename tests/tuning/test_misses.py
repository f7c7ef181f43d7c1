import contextvars
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.tuning.fake_op import A, B
from tests.tuning.samples import RESAVED
from tests.tuning.test_processes import PATIENCE, answers, context, exit_code
from torch_tunedops._settings import settings
from torch_tunedops.tuning import cache, calls, misses

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture
def file(op, tmp_path):
    """Record the op's misses in this file, whose folder does not exist yet."""
    op.dispatcher.tunable_offline = True
    with settings(tune="off", misses_file=tmp_path / "logs" / "misses.json"):
        yield tmp_path / "logs" / "misses.json"


def lengths(file):
    return [call.arguments[0].shape[0] for call in calls.load(file)]


def test_each_key_is_recorded_once_even_by_a_later_process(op, file, cache_dir):
    for _ in range(2):
        assert {op.choice(length) for length in (8, 7, 8, 100)} == {(A, "default")}
        op.dispatcher.forget()
    assert lengths(file) == [8, 100]
    assert not cache_dir.exists()


def test_a_recorded_call_is_tuned_without_being_run(op, file):
    op()
    op.steps.clear()
    (call,) = calls.load(file)
    task = op.dispatcher.describe(*call.outlines(torch.device("cpu")))
    with settings(tune="quick"):
        first, second = op.dispatcher.tune(task), op.dispatcher.tune(task)
    assert (first.entry.config, first.searched, second.searched) == (B, True, False)
    assert not op.seen("run")
    assert op.choice() == (B, "cache")


def test_only_what_an_offline_search_could_mend_is_recorded(op, file):
    with settings(tune="quick"):
        op(8)
    op.dispatcher.forget()
    assert op.choice(8) == (B, "cache")
    with settings(native="always"):
        op(100)
    op.dispatcher("unsupported", torch.zeros(2, dtype=torch.int32))
    op.dispatcher.tunable_offline = False
    op(200)
    assert not file.parent.exists()


def test_a_known_key_does_not_touch_the_file(op, file):
    op(8)
    file.unlink()
    op(8)
    op(7)
    assert not file.exists()


def test_processes_and_their_threads_lose_no_miss_and_repeat_none(op, file, fork):
    ranks = context.Value("i", 0)

    def serve():
        with ranks.get_lock():
            own, ranks.value = 2 ** (5 + ranks.value), ranks.value + 1
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(contextvars.copy_context().run, op.choice, n) for n in (2, own, 4, 8, 2, 16)]
            return {future.result()[1] for future in futures}

    assert answers(fork, 6, serve) == [{"default"}] * 6
    assert sorted(lengths(file)) == [2**power for power in range(1, 11)]


def test_a_recorder_killed_mid_write_leaves_the_file_whole(op, file, fork):
    def write_half(path, data):
        with open(path, "wb") as draft:
            draft.write(data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def victim():
        Path.write_bytes = write_half
        op(100)

    op(8)
    assert exit_code(fork(victim)) == -signal.SIGKILL
    op(200)
    assert lengths(file) == [8, 200]


def test_a_stopped_recorder_costs_one_wait(op, file, fork, monkeypatch):
    op(8)
    held, waits = context.Event(), []

    def hold():
        with cache.holding(Path(f"{file}.lock"), PATIENCE):
            held.set()
            time.sleep(PATIENCE)

    holder, holding = fork(hold), cache.holding
    assert held.wait(PATIENCE)
    os.kill(holder.pid, signal.SIGSTOP)
    monkeypatch.setattr(misses, "LOCK_TIMEOUT", 0.1)
    monkeypatch.setattr(cache, "holding", lambda path, timeout: waits.append(timeout) or holding(path, timeout))
    op(100)
    op(200)
    assert (lengths(file), waits) == ([8, 100, 200], [0.1, 0])


@pytest.mark.parametrize("way", [*RESAVED, "emptied"])
def test_recording_goes_on_in_a_resaved_file(op, file, way):
    op(8)
    file.write_bytes(RESAVED[way](file.read_text()) if way in RESAVED else b"")
    op(100)
    assert lengths(file) == ([8, 100] if way in RESAVED else [100])


@pytest.mark.parametrize("trouble", ["someone else's", "folder", "pipe", "at its limit"])
def test_an_unusable_file_is_left_alone_and_costs_one_warning(op, file, monkeypatch, trouble):
    file.parent.mkdir()
    if trouble == "someone else's":
        file.write_text('{"precious": true}')
    elif trouble == "at its limit":
        op(2)
        monkeypatch.setattr(calls, "MAX_BYTES", file.stat().st_size)
    else:
        (os.mkdir if trouble == "folder" else os.mkfifo)(file)
    before = file.stat()
    with pytest.warns(RuntimeWarning, match="cannot record misses") as caught:
        assert op.choice(8) == op.choice(100) == (A, "default")
    assert len(caught) == 1
    assert (file.stat().st_ino, file.stat().st_size) == (before.st_ino, before.st_size)
