"""A table's entry is judged across all the calls that it serves."""

import pytest

from tests.tuning.fake_op import A, B, C, FakeOp, FakeTask
from torch_tunedops.tuning import tabulate
from torch_tunedops.tuning.contract import NATIVE, Config

pytestmark = pytest.mark.usefixtures("op")


def calls(*microseconds):
    """One fake op for each call, with its times for A, B, C and PyTorch."""
    ops = [FakeOp() for _ in microseconds]
    for op, times in zip(ops, microseconds, strict=True):
        op.microseconds = dict(zip((A, B, C, NATIVE), times, strict=True))
    return ops


def measure(ops):
    region = tabulate.Region(
        "default", {"causal": False}, [FakeTask(op, 8) for op in ops], {"dtype": "float32"}, ["kernel"]
    )
    rows = tabulate.measure("fake", region, "quick")
    assert {(row.kind, row.origin) for row in rows} == {("default", "measured")}
    return [Config(row.implementation, row.options) for row in rows], rows


def test_the_fastest_on_one_call_loses_to_a_config_that_is_good_on_all():
    configs, rows = measure(calls((100, 105, 120, 210), (135, 100, 110, 150)))
    assert configs == [B, C]
    assert rows[0].when == {"causal": False}
    assert rows[0].note.endswith("2 calls: 1.50x to 2.00x PyTorch's speed.")


def test_pytorch_comes_first_if_it_wins_any_call():
    configs, rows = measure(calls((100, 110, 120, 200), (100, 110, 120, 90)))
    assert configs == [NATIVE, A, B]
    assert rows[0].when == {"causal": False, "dtype": "float32"}


@pytest.mark.parametrize("fault", ["wrong", "compile", "time", "refused"])
def test_a_config_that_fails_on_one_call_gets_no_row(fault):
    ops = calls((50, 100, 120, 200), (50, 100, 120, 200))
    if fault == "wrong":
        ops[1].half_written = {A}
    elif fault == "refused":
        del ops[1].microseconds[A]
    else:
        ops[1].hooks[fault, A] = RuntimeError
    assert measure(ops)[0] == [B, C]


def test_no_working_config_is_an_error_that_says_why():
    ops = calls((50, 100, 120, 200))
    ops[0].half_written = {A, B, C}
    with pytest.raises(RuntimeError, match="half of the output"):
        measure(ops)
