"""The private form of `rope`, whose table holds any 2x2 matrix for each pair."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.ops.vector.oracle import BF16, FP32, among_nan, randn

rope = torch.ops.tuned._rope_by_matrices.default

CALLS = {
    "normed heads": lambda: (randn(2, 5, 3, 32).transpose(1, 2), randn(2, 1, 5, 64, dtype=FP32), randn(32)),
    "ragged width": lambda: (among_nan(randn(7, 3, 12)), among_nan(randn(7, 1, 24, dtype=BF16)), None),
    "one strided row of matrices": lambda: (randn(9, 8, dtype=FP32), randn(32, dtype=FP32)[::2], None),
}


def exact(x, matrices, weight):
    x = x.double() if weight is None else F.rms_norm(x.double(), x.shape[-1:], weight.double(), 1e-6)
    return (matrices.double().unflatten(-1, (-1, 2, 2)) @ x.unflatten(-1, (-1, 2, 1))).flatten(-3)


@pytest.mark.parametrize(("native", "tune"), [("never", "off"), ("never", "quick"), ("always", "off")])
@pytest.mark.parametrize("name", CALLS)
def test_against_float64(name, native, tune):
    args = CALLS[name]()
    with tt.settings(native=native, tune=tune), tt.trace() as calls:
        got = rope(*args, 1e-6)
    assert [(call.op, call.implementation) for call in calls] == [("rope", "rope" if native == "never" else "native")]
    assert got.is_contiguous() and got.dtype == args[0].dtype
    assert (got - exact(*args)).norm() <= 2 * torch.finfo(got.dtype).eps * exact(*args).norm()


@pytest.mark.parametrize("shape", [(5, 16), (4, 32), ()])
def test_matrices_of_the_wrong_shape_are_named(shape):
    with pytest.raises(RuntimeError, match="matrices"):
        rope(randn(5, 16), randn(*shape), None, 1e-6)
