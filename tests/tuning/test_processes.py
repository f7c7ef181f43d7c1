"""Several processes or threads on one cache, with real locks and signals."""

import fcntl
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.tuning.fake_op import A, B, C
from torch_tunedops.tuning.search import EFFORTS

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

PATIENCE = 60
context = multiprocessing.get_context("fork")


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


def answers(fork, count, function):
    """Call `function` in `count` processes at once."""
    barrier, queue = context.Barrier(count), context.Queue()

    def work():
        barrier.wait(PATIENCE)
        queue.put(function())

    processes = [fork(work) for _ in range(count)]
    results = [queue.get(timeout=PATIENCE) for _ in processes]
    assert [exit_code(process) for process in processes] == [0] * count
    return results


@pytest.fixture
def holder(op, fork):
    """A process that is in the middle of searching the op's key, and stays there."""
    searching = context.Event()

    def hold():
        op.hooks["trial"] = lambda: (searching.set(), time.sleep(10 * PATIENCE))
        op()

    process = fork(hold)
    assert searching.wait(PATIENCE)
    return process


def test_many_processes_on_one_cold_key_make_one_search(op, fork):
    op.hooks["trial"] = lambda: time.sleep(0.3)
    results = answers(fork, 8, op.choice)
    assert sorted(results, key=str) == [(B, "cache")] * 7 + [(B, "search")]
    assert op.choice() == (B, "cache")


def test_a_lock_that_never_excludes_only_costs_duplicate_work(op, fork, monkeypatch, cache_dir):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    everyone_is_searching = context.Barrier(4)
    op.hooks["trial"] = lambda: everyone_is_searching.wait(PATIENCE)
    assert answers(fork, 4, op.choice) == [(B, "search")] * 4
    assert op.choice() == (B, "cache")
    assert not list(cache_dir.rglob("*.tmp"))


def test_a_writer_killed_mid_write_harms_no_other(op, fork):
    def write_half(path, data):
        with open(path, "wb") as file:
            file.write(data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def writer(length):
        if length == 8:
            Path.write_bytes = write_half
        op(length)

    lengths = [2**power for power in range(1, 9)]
    processes = [fork(lambda length=length: writer(length)) for length in lengths]
    assert list(map(exit_code, processes)) == [-signal.SIGKILL if length == 8 else 0 for length in lengths]
    assert [op.choice(length) for length in lengths] == [(B, "search" if n == 8 else "cache") for n in lengths]


def test_after_a_holder_is_killed_a_waiting_caller_proceeds(op, holder):
    killer = threading.Timer(0.2, holder.kill)
    killer.start()
    assert op.choice() == (B, "search")
    killer.join()
    assert exit_code(holder) == -signal.SIGKILL


def test_a_stopped_holder_costs_one_bounded_wait(op, ship_table, holder, monkeypatch):
    ship_table(C)
    os.kill(holder.pid, signal.SIGSTOP)
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], waiting=0.2))
    with pytest.warns(RuntimeWarning, match="another process has held"):
        assert op.choice() == (C, "table")
    holder.kill()
    holder.join()
    assert op.choice() == op.choice(7) == (C, "table")
    assert not op.searches
    assert op.choice(100) == (B, "search")


@pytest.mark.filterwarnings("ignore:.*another process has held")
def test_a_fork_during_a_search_keeps_exclusion_and_can_search_other_keys(op, fork, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], waiting=0.2))
    searching, finish = threading.Event(), threading.Event()
    op.hooks["trial"] = lambda: (searching.set(), finish.wait(PATIENCE))

    def child(length):
        op.hooks.clear()
        return op.choice(8), op.choice(length)

    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(op.choice)
        try:
            assert searching.wait(PATIENCE)
            # The second child shows that the first one's exit did not release the parent's lock.
            for length in (100, 200):
                assert answers(fork, 1, lambda n=length: child(n)) == [((A, "default"), (B, "search"))]
        finally:
            finish.set()
        assert parent.result() == (B, "search")


def test_a_forked_child_inherits_what_its_parent_learnt(op, fork, cache_dir):
    op()
    for path in cache_dir.rglob("*.json"):
        path.unlink()
    assert answers(fork, 1, lambda: op.choice(7)) == [(B, "cache")]


def test_threads_search_one_at_a_time_and_each_key_once(op):
    alone, overlaps = threading.Lock(), []

    def linger():
        if alone.acquire(blocking=False):
            time.sleep(0.05)
            alone.release()
        else:
            overlaps.append(threading.get_ident())

    op.hooks["trial"] = linger
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(op, [8, 7, 8, 100, 100, 200]))
    assert (op.searches, overlaps) == (3, [])
    assert set(op.seen("run")) == {B}
