"""What shows only at full size, or only on a GPU."""

import pytest
import torch

from tests.ops.attention.oracle import same_bits
from tests.ops.matmul.kernels import available
from tests.ops.matmul.oracle import Matmul, assert_right, linear, mapped, matmul
from torch_tunedops.arch import detect
from torch_tunedops.library.registry import dispatcher_for

pytestmark = pytest.mark.gpu
FP16 = torch.float16
CALLS = {
    "bias": lambda m, n, k: linear(m, n, k),
    "geglu": lambda m, n, k: linear(m, n // 2, k, "geglu", dtype=FP16),
    "gate": lambda m, n, k: linear((2, m // 2), n, k, gate=(2, 1), residual=(2, m // 2)),
}


def unsplit(kernel):
    """K is split only for a small output."""
    return kernel.but(splits=1, persistent=True) if "splits" in kernel.options else kernel


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_last_wave(hopper, device, name):
    """Whole waves, with none, a few and too many tiles left over, and with fewer steps than subtiles and more."""
    processors = detect(torch.device(device)).processors
    for tiles in (processors, 2 * processors + 8, processors + processors // 2, 2 * processors - 2):
        for k in (64, 136, 712):
            call = CALLS[name](128 * (tiles // 2) - 8, 496, k)
            first = hopper.check(call)
            assert all(same_bits(hopper.run(call), first) for _ in range(3))


@pytest.mark.parametrize("name", CALLS)
def test_a_last_wave_that_is_split_along_k(hopper, device, name):
    """In two, three and four parts, of which the last is short, and then with no tile left over."""
    kernel, processors = hopper.but(last_wave="split"), detect(torch.device(device)).processors
    for left_over, k, launches in [(8, 1608, 2), (20, 2376, 2), (4, 3144, 2), (0, 1608, 1)]:
        call = CALLS[name](128 * (3 * processors + left_over // 2) - 8, 496, k)
        assert len(dispatcher_for("linear").describe(*call).launches(kernel.config)) == launches
        assert same_bits(kernel.check(call), kernel.run(call))
    call = CALLS[name](128 * (3 * processors + 4), 496, 1608)
    out, saved = kernel.run(call, saves=True)
    assert_right(out, call)
    assert_right(saved, type(call)(*call[:3]))


@pytest.mark.parametrize(
    "options",
    [
        dict(columns=128, subtiles=2, order="columns"),
        dict(columns=64, subtiles=1, last_wave="whole", group=1),
        dict(rows=64, columns=128, subtiles=2, most_stages=4),
        dict(rows=64, columns=256, subtiles=4, group=32),
    ],
    ids=str,
)
def test_other_tiles(device, options):
    available("hopper", device).but(**options).check(CALLS["gate"](5000, 1112, 328))


@pytest.mark.parametrize(("subtiles", "saved"), [(1, 2), (2, 4)])
def test_each_store_has_its_own_subtiles(hopper, subtiles, saved):
    call = CALLS["geglu"](5000, 1104, 328)
    kernel = hopper.but(subtiles=subtiles, saved_subtiles=saved, last_wave="halved" if subtiles > 1 else "whole")
    assert all(map(same_bits, kernel.run(call, saves=True), hopper.run(call, saves=True)))


def test_several_waves_of_transposed_operands(tiled):
    call = matmul((328, 2200), (328, 2104))
    unsplit(tiled).check(Matmul(call.a.t(), call.b))


def test_offsets_beyond_32_bits(tiled):
    def far_apart(x):
        return torch.empty(x.shape[0], 2**20, dtype=x.dtype, device=x.device)[:, : x.shape[1]].copy_(x)

    for call, name in [(linear(2049, 64, 64), "input"), (linear(64, 2056, 64), "weight")]:
        assert same_bits(tiled.run(call._replace(**{name: far_apart(getattr(call, name))})), tiled.run(call))


@pytest.mark.parametrize("name", ["pointers", "hopper"])
def test_an_output_beyond_32_bits(device, name):
    call = linear(2**18 + 8, 2**13, 8)
    assert_right(available(name, device).run(call)[-200:], call._replace(input=call.input[-200:]))


def test_more_matrices_than_a_grids_second_dim_allows(tiled):
    unsplit(tiled).check(matmul((66000, 8, 8), (66000, 8, 8)))


def test_a_cuda_graph_replays_on_new_inputs(kernel):
    call = linear(3, 136, 520)
    kernel.run(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel.run(call)
    mapped(call, torch.Tensor.neg_)
    graph.replay()
    assert_right(out, call)


@pytest.mark.parametrize("name", CALLS)
def test_inference_allocates_only_the_output(ours_only, name):
    call = CALLS[name](4096, 2048, 256)
    call.ours()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = call.ours()
    assert torch.cuda.max_memory_allocated() - before < 1.1 * out.nbytes


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_cublaslts_epilogue_is_a_candidate_and_is_right(activation):
    call, dispatcher = linear((2, 70), 136, 72, activation, gate=(2, 1), residual=(2, 70)), dispatcher_for("linear")
    (config,) = [config for config in dispatcher.describe(*call).candidates(False) if config.is_native]
    with dispatcher.force(config):
        assert_right(call.ours(), call)
