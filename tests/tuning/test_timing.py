"""The GPU's stopwatch, against a simulated stream and, where there is one, a real one."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tests.tuning.fake_op import FakeTrial
from torch_tunedops.tuning import benchmarker, search, timing
from torch_tunedops.tuning.contract import NATIVE, Config


class Stream:
    """A host clock, and a queue that runs behind it."""

    def __init__(self):
        self.host = self.drained = 0.0
        self.hertz = 1.7e9

    def enqueue(self, seconds, launch=2e-6):
        self.host += launch
        self.drained = max(self.drained, self.host) + seconds

    def synchronize(self):
        self.host = max(self.host, self.drained)


class Event:
    def __init__(self, stream):
        self.stream = stream

    def record(self):
        self.stream.enqueue(0.0)
        self.time = self.stream.drained

    def query(self):
        return self.stream.host >= self.time

    def synchronize(self):
        self.stream.host = max(self.stream.host, self.time)

    def elapsed_time(self, end):
        assert end.query()
        return (end.time - self.time) * 1e3


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    clock = SimpleNamespace(perf_counter=lambda: stream.host, monotonic=lambda: stream.host)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(search, "time", clock)
    monkeypatch.setattr(benchmarker, "time", clock)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(stream))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: stream.enqueue(cycles / stream.hertz))
    return stream


@pytest.mark.parametrize("hertz", [1e8, 1.7e9, 8e9])
@pytest.mark.parametrize("launch", [10e-6, 40e-6, 120e-6])
@pytest.mark.parametrize("seconds", [5e-6, 39e-6, 70e-6, 500e-6, 8e-3, 0.4])
def test_the_host_is_not_timed(stream, seconds, launch, hertz):
    stream.hertz = hertz
    watch = timing.GpuStopwatch(lambda: stream.enqueue(seconds, launch))
    assert watch.sample(0.05, 0.05) == pytest.approx(seconds, rel=0.005)


@pytest.mark.parametrize("hertz", [1e8, 2.5e7, 1.7e9])
def test_a_delay_lasts_as_long_on_any_clock(stream, hertz):
    stream.hertz = hertz
    watch = timing.GpuStopwatch(lambda: stream.enqueue(5e-6, launch=120e-6))
    watch.sample(0.0, 0.0)
    began = stream.host
    watch.sample(0.0, 0.0)
    assert stream.host - began == pytest.approx(watch.delay, rel=0.1)
    assert watch.delay < 2 * 32 * 120e-6


def test_a_call_that_waits_for_the_gpu_is_still_timed(stream):
    def run():
        stream.enqueue(50e-6, launch=10e-6)
        stream.synchronize()

    assert timing.GpuStopwatch(run).sample(0.01, 0.01) == pytest.approx(60e-6, rel=0.1)


@pytest.mark.parametrize("seconds", [5e-6, 60e-6, 900e-6, 3e-3, 8e-3])
def test_a_quick_search_keeps_to_its_simulated_budget(op, stream, monkeypatch, seconds):
    configs = [Config.of("kernel", block=block) for block in range(1, 9)]
    op.microseconds = dict.fromkeys([*configs, NATIVE], seconds * 1e6) | {configs[5]: seconds * 0.95e6}

    def runner(trial, config):
        return lambda: stream.enqueue(op.microseconds[config] * 1e-6, launch=40e-6)

    monkeypatch.setattr(FakeTrial, "runner", runner)
    monkeypatch.setattr(timing, "stopwatch", lambda run, device: timing.GpuStopwatch(run))
    op.hooks["check"] = lambda: stream.enqueue(seconds, launch=0.02)
    assert op.choice() == (configs[5], "search")
    assert stream.host < 2.1


def test_the_host_stopwatch_leaves_out_the_settling(stream):
    def run():
        stream.host += 0.004 if stream.host < 0.01 else 0.001

    assert timing.stopwatch(run, torch.device("cpu")).sample(0.01, 0.01) == pytest.approx(0.001)


def test_capture_is_asked_of_the_tensors_device(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext(current.append(device.index)))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 1)
    assert [timing.capturing(torch.device(name)) for name in ("cuda:0", "cuda:1", "cpu")] == [False, True, False]


@pytest.mark.gpu
def test_a_real_gpu_ranks_calls_that_are_shorter_than_their_launch():
    device = torch.device("cuda")
    short, long = (
        timing.stopwatch(lambda cycles=cycles: torch.cuda._sleep(cycles), device).sample(0.01, 0.02)
        for cycles in (1_000, 20_000)
    )
    assert 0 < short < long


def test_short_calls_are_all_timed_in_bursts_if_one_is(stream):
    watches = [timing.GpuStopwatch(lambda s=s: stream.enqueue(s, 40e-6)) for s in (30e-6, 90e-6, 5e-3)]
    assert [watch.host_bound for watch in watches] == [True, False, False]
    timing.time_alike(watches)
    assert [watch.host_bound for watch in watches] == [True, True, False]
    assert watches[1].sample(0.01, 0.01) == pytest.approx(90e-6, rel=0.005)
