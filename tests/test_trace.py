import dataclasses
import threading

import pytest

from torch_tunedops._trace import TraceRecord, open_traces, record, trace


def note(op="op"):
    record(op, "kernel", (("block", 64),), "table")


def test_a_record_is_frozen():
    with trace() as calls:
        note()
    assert calls == [TraceRecord("op", "kernel", {"block": 64}, "table", None)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        calls[0].source = "cache"


def test_traces_nest_even_while_equal():
    with trace() as outer:
        with trace() as inner:
            note("both")
        note("outer")
    note("neither")
    assert [call.op for call in outer] == ["both", "outer"]
    assert [call.op for call in inner] == ["both"]


def test_an_exception_closes_the_trace():
    with pytest.raises(KeyError), trace():
        raise KeyError
    assert not open_traces


def test_other_threads_are_seen():
    with trace() as calls:
        thread = threading.Thread(target=note)
        thread.start()
        thread.join()
    assert len(calls) == 1


def test_each_record_owns_its_config():
    with trace() as outer, trace() as inner:
        note()
        inner[0].config.clear()
        note()
    assert [call.config for call in [*outer, inner[1]]] == [{"block": 64}] * 3
