"""Two searches never time on one device at once."""

import dataclasses
import itertools
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.tuning.fake_op import A, B, FakeOp
from torch_tunedops._settings import settings
from torch_tunedops.tuning import exclusion, search

CPU = torch.device("cpu")


def note_timing(op, log):
    def timed():
        began = time.monotonic()
        time.sleep(0.001)
        with open(log, "a") as file:
            print(began, time.monotonic(), file=file)

    op.hooks["time"] = timed


def assert_no_overlap(log, searches):
    spans = sorted(tuple(map(float, line.split())) for line in log.read_text().splitlines())
    assert len(spans) >= 16 * searches
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


def test_processes_with_their_own_caches_take_turns(op, fork, tmp_path):
    note_timing(op, tmp_path / "log")
    together = multiprocessing.get_context("fork").Barrier(4)

    def work():
        settings(cache_dir=tmp_path / str(os.getpid()))
        together.wait()
        assert op.choice() == (B, "search")

    for process in [fork(work) for _ in range(4)]:
        process.join(60)
        assert process.exitcode == 0
    assert_no_overlap(tmp_path / "log", 4)


def test_threads_take_turns(op, tmp_path):
    ops = [FakeOp() for _ in range(4)]
    for index, each in enumerate(ops):
        each.fingerprint = str(index)
        note_timing(each, tmp_path / "log")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: each(), ops))
    assert_no_overlap(tmp_path / "log", 4)


@pytest.mark.filterwarnings("ignore:.*another search has kept")
@pytest.mark.parametrize(("sent", "expected"), [(signal.SIGKILL, (B, "search")), (signal.SIGSTOP, (A, "default"))])
def test_a_dead_holder_frees_the_device_and_a_stuck_one_costs_only_the_search(op, fork, monkeypatch, sent, expected):
    monkeypatch.setitem(search.EFFORTS, "quick", dataclasses.replace(search.EFFORTS["quick"], waiting=0.3))
    holding = multiprocessing.get_context("fork").Event()

    def hold():
        with exclusion.exclusive(CPU, 10):
            holding.set()
            time.sleep(60)

    holder = fork(hold)
    assert holding.wait(30)
    os.kill(holder.pid, sent)
    if sent == signal.SIGKILL:
        holder.join()
    assert op.choice() == expected


def test_a_search_goes_on_where_there_can_be_no_lock(op, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(exclusion, "lock_folder", lambda: tmp_path / "file" / "folder")
    assert op.choice() == (B, "search")
