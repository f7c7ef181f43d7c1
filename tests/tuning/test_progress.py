import io
import logging
import re
import sys
import threading

import pytest
import torch

from tests.tuning.fake_op import B
from torch_tunedops.tuning import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def stderr(monkeypatch):
    """Install a stream as stderr, in a program that has not configured logging and whose searches are all long."""

    def install(stream):
        monkeypatch.setattr(progress, "MOMENT", 0.0)
        monkeypatch.setattr(progress.logger, "propagate", False)
        monkeypatch.setattr(progress.logger, "handlers", [])
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return install


def test_a_long_search_logs_one_line(op, stderr):
    stream = stderr(io.StringIO())
    op()
    op()
    (line,) = stream.getvalue().splitlines()
    assert "fake(length=8, dtype=float32, causal=False)" in line
    assert "kernel(block=2) 50.0 us beats PyTorch 80.0 us" in line


def test_a_short_search_is_silent(op, stderr, monkeypatch):
    stream = stderr(io.StringIO())
    monkeypatch.setattr(progress, "MOMENT", 600.0)
    assert op().source == "search"
    assert stream.getvalue() == ""


def test_a_terminal_gets_a_bar_instead_and_no_thread_is_left(op, stderr):
    stream = stderr(Terminal())
    threads = set(threading.enumerate())
    op()
    assert "Tuning kernels" in stream.getvalue()
    assert "searched" not in stream.getvalue()
    assert set(threading.enumerate()) <= threads


def test_one_bar_counts_the_searches_of_a_warm_up(op, stderr, monkeypatch):
    monkeypatch.setattr(progress, "_warm_up", progress._WarmUp())
    stream, inputs = stderr(Terminal()), [torch.zeros(size) for size in (4, 400, 40000)]
    for x in inputs[:2]:
        op.dispatcher.upcoming(op.dispatcher.describe(x))
    for x in inputs:
        op.dispatcher(x.shape, x)
    assert list(dict.fromkeys(re.findall(r"Tuning kernels:.*? (\d/\d)", stream.getvalue()))) == ["0/2", "1/2", "2/3"]


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_the_loggers_level_silences_both(op, stderr, caplog, kind):
    stream = stderr(kind())
    caplog.set_level(logging.ERROR, "torch_tunedops")
    assert op().source == "search"
    assert stream.getvalue() == ""


def test_a_closed_stderr_fails_no_search(op, stderr):
    stderr(io.StringIO()).close()
    assert op.choice() == (B, "search")
