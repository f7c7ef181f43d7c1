"""What only a GPU shows: real sizes, far offsets, graphs and memory."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.vector.oracle import FP32, Call, channels_last, check, check_gradients, gradients, randn, typical
from tests.ops.vector.test_conformance import grouped, modulated, rotated

pytestmark = pytest.mark.gpu

LARGE = {
    "gated_residual": lambda: Call("gated_residual", *randn(2, 2, 4095, 1536), randn(2, 1, 1536, dtype=FP32)),
    "gated_activation": lambda: Call("gated_activation", *randn(2, 2047, 5120).chunk(2, -1), "gelu"),
    "rms_norm": lambda: Call("rms_norm", randn(1, 4607, 24, 128), randn(128)),
    "layer_norm": lambda: modulated(randn(2, 4095, 1536), 2, 1, 1536, dtype=FP32),
    "rope": lambda: rotated(randn(1, 4607, 24, 128), 4607, 1, 128, norm=True),
    "group_norm": lambda: grouped(randn(1, 128, 312, 328), 32),
    "group_norm-last": lambda: grouped(channels_last(randn(2, 320, 120, 136)), 32),
    "group_norm-small": lambda: grouped(randn(2, 1280, 32, 32), 32),
    "group_norm-small-last": lambda: grouped(channels_last(randn(2, 1280, 32, 32)), 32),
}


@pytest.fixture(autouse=True)
def ours_only():
    with tt.settings(native="never"):
        yield


@pytest.mark.parametrize("name", LARGE)
def test_real_sizes_with_every_config_of_a_quick_search(name):
    call = LARGE[name]()
    for config in call.configs():
        assert torch.equal(check(call, config), check(call, config))


@pytest.mark.parametrize("name", LARGE)
def test_gradients_of_real_sizes_are_right_and_repeat(name):
    call = LARGE[name]()
    grad = torch.randn_like(call.args[0])
    check_gradients(call, grad=grad)
    assert all(map(torch.equal, gradients(call, Call.ours, grad), gradients(call, Call.ours, grad)))


@pytest.mark.parametrize("name", LARGE)
def test_nothing_as_large_as_the_output_is_allocated(name):
    call = LARGE[name]()
    call.ours()
    torch.cuda.reset_peak_memory_stats()
    out = call.ours()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= out.nbytes / 8


def test_offsets_beyond_32_bits(op):
    """Sample 2 starts 2**31 elements in, although its stride fits in 32 bits."""
    call = typical(op, batch=3)
    x, *others = call.tensors
    far = x.new_empty(2**31 + x[0].numel()).as_strided(x.shape, (2**30, *x.stride()[1:])).copy_(x)
    check(call.with_tensors([far, *others]))
    check_gradients(call.with_tensors([far, *others]), grad=far)


@pytest.mark.parametrize("op", ["add", "layer_norm", "rope", "group_norm"])
def test_an_output_beyond_32_bits(op):
    row = randn(1, 32, 2048)
    x, table = row.expand(2**15 + 1, -1, -1), randn(32, 2048)
    rest = {"add": (table,), "layer_norm": (), "rope": (table, table), "group_norm": (4,)}[op]
    last = Call(op, x, *rest).ours()[-1:].clone()
    torch.testing.assert_close(last, check(Call(op, row, *rest)))


def test_more_programs_than_a_second_grid_dim_holds():
    check(grouped(randn(4097, 32, 8), 16))


def test_a_graph_replays_on_new_inputs(op):
    call, graph = typical(op, length=700), torch.cuda.CUDAGraph()
    call.ours()
    with torch.cuda.graph(graph):
        out = call.ours()
    for x in call.tensors:
        x.normal_()
    graph.replay()
    assert torch.equal(out, check(call))


def test_a_scalar_on_the_cpu_goes_to_pytorch():
    x, gate = randn(4, 8), torch.tensor(0.5)
    with tt.settings(native="race"), tt.trace() as calls:
        assert torch.equal(torch.ops.tuned.gated_residual(x, x, gate), x + gate * x)
        assert torch.equal(torch.ops.tuned.add(gate, x), gate + x)
    assert [call.source for call in calls] == ["fallback"] * 2
