"""Every implementation, on calls with many tiles or large offsets, and with every config that a search can pick."""

import math

import pytest
import torch
import triton

from tests.ops.attention.oracle import Call, assert_right, holes, noise, random_call, same_bits
from torch_tunedops.ops.attention.hopper.schedule import schedule
from torch_tunedops.ops.attention.op import FLASH_ATTN

SHARES = 6


@pytest.fixture(autouse=True)
def _release_memory():
    """Several test processes may share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(SHARES))
def test_every_config_that_a_search_can_pick(kernel, make, share):
    """Cut into shares, so that parallel test processes compile different kernels."""
    call = make(777, 1100, lead=(2, 20))
    for config in kernel.configs(call, exhaustive=True)[share::SHARES]:
        try:
            kernel.run(call, config)
        except triton.OutOfResources:
            # The portable kernel leaves shared memory to the compiler, and a search drops what does not load.
            assert kernel.name == "portable" and config != kernel.configs(call)[0]
            continue
        for factor in (1, 8, 60):
            scaled = call._replace(q=call.q * factor)
            assert_right(kernel.run(scaled, config), scaled, floor=0.125, label=f"{config}, scores x{factor}:")


@pytest.mark.gpu
@pytest.mark.parametrize("kv_len", [1, 77, 128, 129, 300, 512, 600, 850])
@pytest.mark.parametrize("masked", [False, True])
def test_many_tiles_for_each_program(kernel, make, kv_len, masked):
    """One to seven blocks a tile, so that tiles start at every place in the ring of stages."""
    call = make(200, kv_len, lead=(7, 43))
    factors = torch.tensor([1, 8, 1, 60, 4], device="cuda", dtype=call.q.dtype).repeat(9)[:43, None, None]
    call = call._replace(q=call.q * factors)
    if masked:
        lengths = torch.linspace(0, kv_len, 7, device="cuda").view(7, 1, 1, 1)
        call = call._replace(mask=torch.arange(kv_len, device="cuda") < lengths)
    kernel.check_each_schedule(call)


@pytest.mark.gpu
def test_many_causal_tiles(kernel, make):
    call = make(700, 900, lead=(2, 20), causal=True)
    kernel.check_each_schedule(call._replace(q=call.q * 6))


@pytest.mark.gpu
@pytest.mark.parametrize("name", "qkv")
def test_nan_does_not_leak_into_a_programs_next_tile(kernel, name):
    call = random_call(200, 200, lead=(1, 301))
    getattr(call, name)[:, ::7] = math.nan
    kernel.check_each_schedule(call)


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", [(True, False), (False, True), (True, True)], ids=["tall", "short", "both"])
@pytest.mark.parametrize("kv_len", [100, 400])
def test_tall_and_short_tiles(hopper, make, kinds, kv_len):
    for config in hopper.configs(make()):
        call = _call_with_tiles(make(1, kv_len), config, kinds)
        call = make(call.q.shape[-2], kv_len, lead=call.q.shape[:2])
        call = call._replace(q=call.q * 6)
        assert_right(hopper.run(call, config), call, label=str(config))


def _call_with_tiles(row, config, kinds):
    """Widen a call of one row until its schedule has just these kinds of tile, in several waves if any does."""
    for heads in (150, 140, 100, 67, 50, 24, 7, 1):
        for q_len in range(50, 800, 64):
            call = row.map(lambda x, heads=heads: x.expand(1, heads, -1, -1))
            call = call._replace(q=call.q.expand(-1, -1, q_len, -1))
            task = FLASH_ATTN.task(*call)
            tiles = schedule(task.problem, config.as_dict()["warpgroups"], task.arch.processors)
            if (tiles.tall > 0, tiles.short > 0) == kinds:
                return call
    pytest.fail(f"no shape gives {config} such tiles")


@pytest.mark.gpu
@pytest.mark.parametrize("lead", [(65536, 1), (8192, 8), (1, 65537)], ids=str)
def test_more_matrices_than_a_grid_dim_holds(kernel, lead):
    generator = torch.Generator("cuda").manual_seed(0)
    call = Call(*torch.randn(3, *lead, 16, 64, device="cuda", dtype=torch.float16, generator=generator))
    out = kernel.run(call)
    assert out.isfinite().all()

    def sample(x):
        matrices = x.flatten(0, 1)
        return torch.cat([matrices[::97], matrices[-3:]])[None]

    assert_right(sample(out), call.map(sample))


def _spread(tensors, dim):
    """Copy tensors into one buffer, in which their last entries along `dim` start at element 2**31 or later."""
    stride = 2**31 // (tensors[0].shape[dim] - 1)
    inner = tensors[0].select(dim, 0).contiguous()
    strides = [*inner.stride()[:dim], stride, *inner.stride()[dim:]]
    # On a CPU untouched pages cost nothing, so an offset that wraps around can read a margin and not end the process.
    margin = 2**31 if inner.is_cpu else 0
    buffer = inner.new_empty(margin + 2**31 + len(tensors) * inner.numel())
    return [buffer.as_strided(x.shape, strides, margin + i * inner.numel()).copy_(x) for i, x in enumerate(tensors)]


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "heads", "rows"])
def test_input_offsets_beyond_32_bits(kernel, device, dim):
    length = 2049 if device == "cuda" else 33
    call = random_call(length, length, lead=[(3, 1), (1, 3), (1, 1)][dim])
    assert same_bits(kernel.run(Call(*_spread(call[:3], dim))), kernel.check(call))


@pytest.mark.parametrize("dim", [0, 3], ids=["batch", "keys"])
def test_key_mask_offsets_beyond_32_bits(kernel, dim):
    call = random_call(40, 33, lead=(3, 1), mask=holes(3, 1, 1, 33))
    assert same_bits(kernel.run(call._replace(mask=_spread([call.mask], dim)[0])), kernel.check(call))


def test_dense_mask_offsets_beyond_32_bits(kernel, device):
    q_len = 2049 if device == "cuda" else 33
    call = random_call(q_len, 144, mask=holes(1, 1, q_len, 144))
    assert same_bits(kernel.run(call._replace(mask=_spread([call.mask], 2)[0])), kernel.check(call))


@pytest.mark.gpu
def test_output_offsets_beyond_32_bits(kernel):
    call = random_call(1024, 40)
    out = kernel.run(call.map(lambda x: x.expand(2**15 + 1, -1, -1, -1)))
    assert out.numel() > 2**31
    assert_right(out[-1:], call)
    assert all(same_bits(out[index], out[-1]) for index in (0, 2**14, 2**15 - 1))


@pytest.mark.gpu
def test_a_masked_video_call_needs_no_memory_but_its_output(kernel):
    length = 119056
    x = noise(1, 1, length, 128, dtype=torch.bfloat16)
    keep = torch.arange(length, device="cuda") < length - 200
    call = Call(x, x.roll(1, -1), x.roll(2, -1), keep.view(1, 1, 1, length))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = kernel.run(call)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 2**22
    assert_right(out[:, :, ::1009], call._replace(q=call.q[:, :, ::1009]))
