"""What every kernel of `matmul` and `linear` has to get right."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.attention import layouts
from tests.ops.attention.oracle import noise, same_bits
from tests.ops.matmul.kernels import KERNELS, POINTERS, available
from tests.ops.matmul.oracle import Linear, Matmul, assert_right, linear, mapped, matmul

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
TRANSPOSED = layouts.stored_as(1, 0)


def rows_for(kernel, many=150):
    return 3 if kernel.implementation == "thin" else many


EPILOGUES = {
    "none": dict(bias=False),
    "bias": {},
    "relu": dict(activation="relu", dtype=FP16),
    "gelu": dict(activation="gelu", dtype=FP16, bias=False),
    "gelu_tanh": dict(activation="gelu_tanh"),
    "geglu": dict(activation="geglu", dtype=FP16),
    "swiglu": dict(activation="swiglu", bias=False),
    "gate for each sample": dict(gate=(2, 1), residual=(2, None)),
    "fp32 gate for each token": dict(activation="silu", gate=(2, None, FP32)),
    "fp32 residual that samples share": dict(residual=(None, FP32)),
}


def with_epilogue(name, m, n, k):
    options = {
        option: tuple(m if x is None else x for x in value) if isinstance(value, tuple) else value
        for option, value in EPILOGUES[name].items()
    }
    return linear((2, m) if options.keys() & {"gate", "residual"} else m, n, k, **options)


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(kernel, name):
    kernel.check(with_epilogue(name, 2 if kernel.implementation == "thin" else 70, 136, 72))


@pytest.mark.parametrize("name", ["gelu_tanh", "geglu", "gate for each sample"])
def test_the_saved_pre_activation(kernel, name):
    call = with_epilogue(name, rows_for(kernel, 70), 136, 72)
    out, saved = kernel.run(call, saves=True)
    assert_right(out, call)
    assert_right(saved, Linear(*call[:3]))


def test_sizes_around_the_tiles(kernel):
    rows = (1, 2, 4) if kernel.implementation == "thin" else (1, 65, 129)
    for m, (n, k) in zip(itertools.cycle(rows), [(8, 8), (120, 64), (264, 40), (72, 328), (256, 128), (8, 520)]):
        kernel.check(linear(m, n, k))


def test_a_gated_width_that_ends_inside_a_tile(kernel):
    for n in (8, 72, 136):
        kernel.check(linear(rows_for(kernel, 20), n, 64, "geglu", dtype=FP16))


def test_operands_cut_from_wider_ones(kernel):
    """What lies around them is NaN. The samples cannot be viewed as one matrix."""
    call = with_epilogue("gate for each sample", rows_for(kernel, 40), 72, 40)
    kernel.check(mapped(call, lambda x: layouts.cut_from_wider(x) if x.dim() > 1 else x))


@pytest.mark.parametrize(("left", "right"), list(itertools.product(["rows", "columns"], repeat=2)))
def test_transposed_and_batched_operands(tiled, left, right):
    def stored(x, order):
        return x if order == "rows" else x.mT.contiguous().mT

    for a, b in [((136, 72), (72, 264)), ((2, 24, 40), (2, 40, 16)), ((24, 40), (3, 40, 16)), ((3, 24, 40), (40, 16))]:
        call = matmul(a, b)
        tiled.check(Matmul(stored(call.a, left), stored(call.b, right)))


def test_two_runs_agree_bit_for_bit(kernel):
    call = linear(rows_for(kernel, 40), 72, 520)
    assert same_bits(kernel.run(call), kernel.run(call))


def test_the_sum_is_wider_than_the_inputs(kernel):
    """Partial sums pass fp16's range and cancel again."""
    call = linear(rows_for(kernel, 8), 8, 256, "relu", dtype=FP16)
    call.input[:, :128], call.input[:, 128:], call.weight[:], call.bias[:] = 1000, -1000, 2, 1
    assert (kernel.run(call) == 1).all()


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "geglu", "swiglu"])
def test_activations_over_their_whole_range_and_nan(kernel, name):
    call = with_epilogue(name, rows_for(kernel, 8), 136, 8)
    values = torch.cat([torch.linspace(-9, 9, 130), torch.tensor([-6e4, -200, -20, 20, 200, 6e4])])
    call.input.zero_()[:, 0], call.weight[:, 0] = 1, 1
    call.weight[-136:, 0] = values
    if call.bias is not None:
        call.bias.zero_()
    call.input[1, 1] = math.nan
    out, exact = kernel.run(call), mapped(call, torch.Tensor.double).theirs()
    assert out[1].isnan().all()
    torch.testing.assert_close(out[0].double(), exact[0], rtol=torch.finfo(out.dtype).eps, atol=2e-6)


@pytest.mark.parametrize("layout", ["every other column", "odd row stride", "one element in", "transposed"])
def test_unaligned_operands(layout):
    change = layouts.UNALIGNED.get(layout, TRANSPOSED)
    call = linear(37, 45, 51, "swiglu", gate=(37,), residual=(37,))
    POINTERS.check(mapped(call, lambda x: change(x) if x.dim() == 2 or layout != "transposed" else x))


@pytest.mark.parametrize("name", ["pointers", "split", "thin"])
def test_shapes_that_descriptors_cannot_take(device, name):
    kernel = available(name, device)
    for m, n, k in [(1, 64, 511), (3, 65, 65), (1, 1, 9)]:
        call = linear(m, n, k)
        assert not KERNELS["descriptors"].takes(call) and not KERNELS["hopper"].takes(call)
        kernel.check(call)


def test_broadcast_terms():
    call = linear((2, 5), 24, 16)
    for shape in [(), (1,), (5, 1), (2, 1, 1)]:
        term = noise(*shape or (1,), dtype=BF16, seed=7).reshape(shape)
        POINTERS.check(call._replace(gate=term, residual=term, bias=call.bias[:1].reshape(shape[:1] and (1,))))


@pytest.mark.parametrize("name", ["pointers", "descriptors", "split", "thin"])
def test_float32_is_exact_unless_tf32_is_allowed(device, name):
    kernel = available(name, device)
    call = linear(rows_for(kernel, 40), 72, 200, "gelu", dtype=FP32)
    exact = kernel.check(call)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        rough = kernel.check(call, eps=2**-10)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert name == "thin" or torch.version.hip or not same_bits(rough, exact)
    assert same_bits(kernel.run(call), exact)


@st.composite
def broadcast_products(draw):
    m, n, k = (draw(st.sampled_from([1, 2, 8, 19])) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=2))

    def operand(matrix, seed):
        if draw(st.integers(0, 5)) == 0:
            return noise(k, dtype=FP16, seed=seed)
        shape = [draw(st.sampled_from([1, size])) for size in batch][draw(st.integers(0, len(batch))) :] + matrix
        return layouts.stored_as(*draw(st.permutations(range(len(shape)))))(noise(*shape, dtype=FP16, seed=seed))

    return Matmul(operand([m, k], 0), operand([k, n], 1))


@settings(max_examples=20 if torch.cuda.is_available() else 60)
@given(broadcast_products())
def test_any_ranks_broadcasts_and_strides(call):
    POINTERS.but(rows=16, columns=16, num_stages=1).check(call)
