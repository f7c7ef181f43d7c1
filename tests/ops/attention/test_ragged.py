"""Calls whose every edge is ragged, in buffers with no slack. `make memcheck` runs these under compute-sanitizer."""

import pytest
import torch

from tests.ops.attention.oracle import Call, as_mask, formula, holes, noise

LENGTHS = [(1, 1), (65, 127), (193, 385), (450, 77)]
KINDS = {
    "plain": (torch.float16, 64, None, False),
    "bool": (torch.bfloat16, 128, torch.bool, False),
    "additive": (torch.float16, 72, torch.float16, False),
    "causal": (torch.bfloat16, 128, None, True),
    "narrow": (torch.float16, 40, None, False),
}


def ragged(q_len, kv_len, dtype, dim, **rest):
    shapes = [(2, q_len, 4, dim), (2, kv_len, 2, dim), (2, kv_len, 2, dim)]
    return Call(
        *(noise(*shape, dtype=dtype, seed=i).transpose(1, 2) for i, shape in enumerate(shapes)), gqa=True, **rest
    )


def assert_close(out, call):
    """The formula runs on the CPU, so that the sanitizer sees our kernels and little else."""
    exact = formula(Call(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in call)))
    assert (out.cpu() - exact).norm() <= torch.finfo(out.dtype).eps * exact.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_aligned_calls(kernel, kind):
    dtype, dim, mask_dtype, causal = KINDS[kind]
    for q_len, kv_len in LENGTHS:
        mask = mask_dtype and as_mask(holes(2, 1, 1, kv_len), mask_dtype)
        call = ragged(q_len, kv_len, dtype, dim, mask=mask, causal=causal)
        for config in kernel.configs(call)[: None if kernel.name == "hopper" else 1]:
            assert_close(kernel.run(call, config), call)


@pytest.mark.parametrize("dim", [7, 64])
def test_dense_masks_and_odd_head_dims(portable, dim):
    for q_len, kv_len in LENGTHS:
        call = ragged(q_len, kv_len, torch.float16, dim, mask=holes(q_len, kv_len))
        assert_close(portable.run(call), call)
