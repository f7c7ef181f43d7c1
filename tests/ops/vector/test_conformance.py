"""Our kernels against float64. The interpreter takes about 50 ms for a program, so these calls have few."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_tunedops as tt
from tests.ops.vector.oracle import (
    ACTIVATIONS,
    BF16,
    FP16,
    FP32,
    OPERATIONS,
    Call,
    among_nan,
    channels_last,
    check,
    check_gradients,
    gradients,
    randn,
    typical,
)
from torch_tunedops.tuning.contract import Config


def modulated(x, *shape, dtype=BF16, affine=False):
    scale, shift = randn(*shape[:-1], 3 * shape[-1], dtype=dtype).chunk(3, -1)[1:]
    return Call("layer_norm", x, *(randn(2, x.shape[-1], dtype=dtype) if affine else ()), scale=scale, shift=shift)


def rotated(x, *table, dtype=FP32, norm=False, **kwargs):
    return Call("rope", x, *randn(2, *table, dtype=dtype), norm_weight=randn(x.shape[-1]) if norm else None, **kwargs)


def grouped(x, groups, activation="silu", dtype=None):
    return Call("group_norm", x, groups, *randn(2, x.shape[1], dtype=dtype or x.dtype), activation=activation)


CALLS = {
    "add-flat": lambda: Call("add", randn(3, 1001), randn(3, 1001)),
    "add-per-channel": lambda: Call("add", randn(2, 3, 8, 9, dtype=FP16), randn(2, 3, 1, 1, dtype=FP16), alpha=-1.5),
    "add-outer-promoted": lambda: Call("add", randn(7, 1), randn(1, 40, dtype=FP16)),
    "add-scalars": lambda: Call("add", randn(), randn(dtype=FP32)),
    "add-transposed": lambda: Call("add", channels_last(randn(2, 8, 5, 6)), randn(2, 8, 5, 6)),
    "residual-fp32-gate": lambda: Call(
        "gated_residual", randn(2, 3, 1536), randn(2, 3, 1536), randn(2, 1, 1536, dtype=FP32)
    ),
    "residual-broadcast": lambda: Call("gated_residual", randn(72), among_nan(randn(2, 5, 72)), randn(5, 1)),
    "activation-chunks": lambda: Call("gated_activation", *randn(2, 9, 160, dtype=FP16).chunk(2, -1), "gelu"),
    "activation-fp32-gate": lambda: Call("gated_activation", randn(9, 24), randn(24, dtype=FP32), "gelu_tanh"),
    "rms-heads-of-a-chunk": lambda: Call("rms_norm", among_nan(randn(37, 384)).unflatten(-1, (3, 128)), randn(128)),
    "rms-5120": lambda: Call("rms_norm", randn(3, 5120, dtype=FP16), randn(5120, dtype=FP32)),
    "rms-vector": lambda: Call("rms_norm", randn(7, dtype=FP32), None, 0.0),
    "layer-per-sample": lambda: modulated(randn(2, 3, 1152), 2, 1, 1152),
    "layer-per-token-fp32": lambda: modulated(randn(2, 35, 72), 2, 35, 72, dtype=FP32, affine=True),
    "layer-per-position": lambda: modulated(randn(2, 5, 40), 5, 40, affine=True),
    "layer-per-row": lambda: modulated(randn(2, 5, 24), 2, 5, 1),
    "layer-three-dims": lambda: modulated(randn(2, 5, 3, 64).transpose(1, 2), 2, 1, 5, 64),
    "layer-transposed": lambda: Call("layer_norm", randn(48, 11).T, None, randn(96)[::2]),
    "layer-expanded": lambda: Call("layer_norm", randn(1, 33).expand(5, 33), randn(1).expand(33)),
    "rope-flux": lambda: rotated(randn(1, 9, 5, 128), 9, 1, 128, norm=True),
    "rope-half-split": lambda: rotated(randn(2, 3, 5, 64, dtype=FP16), 5, 64, interleaved=False),
    "rope-half-tables": lambda: rotated(among_nan(randn(2, 3, 2, 72)), 2, 3, 1, 36, dtype=BF16),
    "rope-half-both": lambda: rotated(randn(5, 3, 72).transpose(0, 1), 5, 36, interleaved=False, norm=True),
    "rope-strided-tables": lambda: Call("rope", randn(4, 2, 32), *randn(2, 4, 1, 32, dtype=FP32)[..., ::2]),
    "rope-table-per-head": lambda: rotated(among_nan(randn(3, 32)).unflatten(-1, (2, 16)), 3, 2, 16),
    "rope-wide": lambda: rotated(randn(2, 2048), 2, 2048),
    "group-nchw": lambda: grouped(randn(2, 4, 6, 12), 2),
    "group-ragged-tiles": lambda: grouped(randn(1, 10, 7, 11, dtype=FP16), 1, "gelu", FP32),
    "group-channels-last": lambda: grouped(channels_last(randn(2, 40, 9, 9)), 4),
    "group-ragged-slabs": lambda: grouped(channels_last(randn(1, 136, 3, 3)), 34, None),
    "group-wide": lambda: grouped(channels_last(randn(1, 300, 2, 3)), 1, "gelu_tanh"),
    "group-5d": lambda: Call("group_norm", randn(1, 4, 3, 4, 6, dtype=FP32), 2),
    "group-5d-last": lambda: Call("group_norm", channels_last(randn(1, 6, 2, 3, 4)), 3, None, randn(6)),
    "group-3d-strided": lambda: grouped(among_nan(randn(1, 4, 140))[..., ::2], 2, "relu"),
    "group-2d": lambda: grouped(randn(2, 16), 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients(name):
    check_gradients(CALLS[name]())


@pytest.mark.parametrize("name", ["add-flat", "layer-per-token-fp32", "rope-flux"])
def test_every_config_of_a_quick_search(name):
    call = CALLS[name]()
    for config in call.configs():
        check(call, config)


def group_config(launches):
    return Config.of("group_norm", launches=launches, pieces=2, num_warps=4, occupancy=16, run=2)


@pytest.mark.parametrize(("last", "launches"), [(False, 1), (False, 2), (False, 3), (True, 1), (True, 3)])
def test_group_statistics_that_are_split_stay_right_when_the_mean_is_large(last, launches):
    """The mean also drifts along the positions, so that each part has its own."""
    x = randn(1, 8, 601, dtype=FP32, mean=1000.0)
    x += torch.linspace(-3, 3, 601, device=x.device)
    check(grouped(channels_last(x) if last else x, 2), group_config(launches))


@pytest.mark.parametrize("width", [1, 1536, 16385])
def test_rows_stay_right_when_the_mean_is_large(width):
    check(Call("layer_norm", among_nan(randn(2, width, dtype=FP32, mean=1000.0))))


def test_rows_too_wide_for_the_registers():
    check(Call("rms_norm", randn(2, 20000), randn(20000)))
    check(modulated(randn(2, 20000), 20000, affine=True))


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "group_norm"])
def test_squares_beyond_the_range_of_float16(op):
    call = typical(op, FP16)
    call.args[0].mul_(10000)
    assert check(call).isfinite().all()


@pytest.mark.parametrize("op", ["layer_norm", "group_norm"])
def test_a_constant_input_gives_zeros(op, device):
    x = torch.full((1, 6, 72), 300.0, dtype=FP16, device=device)
    assert check(Call(op, x, *([2] if op == "group_norm" else []))).eq(0).all()


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_activations(activation, dtype):
    call = Call("gated_activation", randn(512, dtype=dtype), 4 * randn(512, dtype=dtype), activation)
    check(call)
    check_gradients(call)


def test_a_misaligned_call_after_an_aligned_one(op):
    call = typical(op)
    check(call.map(lambda x: among_nan(x, gap=0)))
    check(call.map(lambda x: among_nan(x, offset=1, gap=0)))


def test_nan_spreads_as_in_pytorch(op):
    call = typical(op)
    call.args[0][(0,) * call.args[0].dim()] = math.nan
    assert torch.equal(call.ours().isnan(), call.exact().isnan())


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty_calls(op, batch, length):
    call = typical(op, batch=batch, length=length)
    shape = call.args[0].shape
    with tt.settings(native="never"):
        assert call.ours().shape == shape
    for x, grad in zip(call.tensors, gradients(call, Call.ours, randn(*shape)), strict=True):
        assert torch.equal(grad, torch.zeros_like(x))


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "rope", "group_norm"])
def test_each_gradient_alone(op):
    call = typical(op, batch=1)
    for index in range(len(call.tensors)):
        check_gradients(call, needed=[index])


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "rope", "group_norm"])
def test_the_gradient_of_a_sum_is_one_number_expanded(op):
    call = typical(op, FP32)
    check_gradients(call, grad=randn(dtype=FP32).expand(call.args[0].shape))


def test_backward_programs_that_take_several_tiles(device):
    config = Config.of("norm_backward", per_thread=8, num_warps=8, occupancy=8)
    rows = 150 if device == "cpu" else 15000
    check_gradients(modulated(randn(rows, 128), 128, affine=True), config)
    config = Config.of("group_norm_backward", pieces=1, num_warps=8, occupancy=16)
    check_gradients(grouped(channels_last(randn(1, 256, rows // 2)), 8), config)


def test_a_backward_of_rows_too_wide_goes_to_pytorch():
    calls = check_gradients(modulated(randn(2, 8200), 8200, affine=True), native="race")
    assert (calls[-1].op, calls[-1].source) == ("layer_norm_backward", "fallback")
    assert "8192" in calls[-1].reason


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith(("rms", "layer", "group"))])
def test_pytorch_as_the_backward_candidate(name):
    assert check_gradients(CALLS[name](), native="always")[-1].implementation == "native"


@st.composite
def broadcast_calls(draw):
    shape = (*draw(st.lists(st.integers(1, 3), max_size=3)), 2 * draw(st.integers(1, 40)))
    dtype = draw(st.sampled_from([FP16, BF16, FP32]))

    def tensor(shape):
        order = draw(st.permutations(range(len(shape))))
        stored = among_nan(
            randn(*(shape[dim] for dim in order), dtype=dtype), *draw(st.tuples(*[st.integers(0, 1)] * 2))
        )
        return stored.permute(*(order.index(dim) for dim in range(len(shape))))

    def partner():
        return tensor([draw(st.sampled_from([1, size])) for size in shape[:-1]] + [shape[-1]])

    op = draw(st.sampled_from(["gated_residual", "layer_norm", "rope"]))
    if op == "layer_norm":
        return Call(op, tensor(shape), scale=partner(), shift=partner())
    return Call(
        op, tensor(shape), partner(), partner(), **({"interleaved": draw(st.booleans())} if op == "rope" else {})
    )


@settings(max_examples=20)
@given(broadcast_calls())
def test_any_layout_and_broadcast(call):
    out = check(call)
    assert out.stride() == OPERATIONS[call.op].allocate(*call.positional()).stride()
