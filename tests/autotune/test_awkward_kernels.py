"""Kernels that `triton.autotune` takes, or gets wrong in silence."""

import pytest
import torch
import triton
import triton.language as tl

import torch_tunedops as tt
from torch_tunedops.autotune import space

CONFIGS = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]


def tuned(kernel, **options):
    return tt.max_autotune(CONFIGS, ["n"], "vector", num_warps=[4], **options)(kernel)


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


@triton.jit
def copy_to_grid(x, grid, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(grid + at, tl.load(x + at, at < n), at < n)


@triton.jit
def sum_one_block(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + at, at < n, 0.0)))


def test_a_parameter_may_be_named_grid(device):
    x, y = torch.arange(40.0, device=device), torch.zeros(40, device=device)
    tuned(copy_to_grid)[blocks](x, y, 40)
    assert torch.equal(x, y)


def test_the_only_right_config_may_be_the_last(device):
    out = torch.zeros(1, device=device)
    kernel = tuned(sum_one_block, reference=lambda arguments: {"out": arguments["x"].sum()[None]})
    kernel[1,](torch.ones(40, device=device), out, 40)
    assert out.item() == 40


def test_a_reference_with_a_misspelt_name_lists_the_right_ones(device):
    x = torch.ones(40, device=device)
    with pytest.warns(RuntimeWarning, match="'result', but the call's arguments are x, grid, n"):
        tuned(copy_to_grid, reference=lambda arguments: {"result": x})[blocks](x, x.clone(), 40)


def test_the_sweep_holds_every_base_config_as_written():
    written = [(2**power, warps, stages) for power, (warps, stages) in enumerate([(4, 3), (8, 3), (4, 4), (2, 5)] * 4)]
    bases = [triton.Config({"BLOCK": block}, num_warps=warps, num_stages=stages) for block, warps, stages in written]
    configs = space.expand("kernel", ["BLOCK"], bases, "cube", {}, space.options.INTERPRETER)
    sweep = space.spread(space.Candidate.of("kernel", ["BLOCK"], config) for config in configs)
    assert [(c.keywords["BLOCK"], c.config.num_warps, c.config.num_stages) for c in sweep] == written
