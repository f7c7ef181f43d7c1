"""Calls whose every edge is ragged, in buffers with no slack. `make memcheck` runs these under compute-sanitizer."""

from functools import partial

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import Call, as_mask, formula, holes, noise
from tests.ops.attention.sparse.calls import Sparse
from tests.ops.attention.variants import oracle as variants

LENGTHS = [(1, 1), (65, 127), (193, 385), (450, 77)]
KINDS = {
    "plain": (torch.float16, 64, None, False),
    "bool": (torch.bfloat16, 128, torch.bool, False),
    "additive": (torch.float16, 72, torch.float16, False),
    "causal": (torch.bfloat16, 128, None, True),
    "narrow": (torch.float16, 40, None, False),
    "wide": (torch.bfloat16, 264, None, False),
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


@pytest.mark.parametrize("size", [64, 128])
def test_lists_of_blocks(kernel, size):
    for q_len, kv_len in LENGTHS:
        blocks = holes(2, 1, -(-q_len // size), -(-kv_len // size))
        call = Sparse(ragged(q_len, kv_len, torch.float16, 64), blocks, size)
        assert_close(call.on(kernel.name), call.dense)
        assert_close(kernel.run(call.dense), call.dense)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_both_passes_of_the_variants(is_packed, deterministic, device):
    shape, extras = dict(heads=(2, 1), dims=(72, 72)), dict(window_size=(90, 0), dropout_p=0.2)
    if is_packed:
        call = variants.packed(device, [65, 0, 1, 131], [7, 3, 0, 129], **shape)
    else:
        call, extras["bias"] = variants.qkv(device, 131, 77, **shape), noise(77)
    with tt.settings(tune="off"):
        variants.check(call, function=partial(variants.ours, deterministic=deterministic), **extras)


@pytest.mark.parametrize("starts", [[0, 290, 30, 300], [-5, 10, 2**31 - 1, 100], [300, 300, 0, 0]])
@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_inconsistent_offsets(starts, deterministic, device):
    call = variants.packed(device, [100] * 3, [100] * 3, heads=(2, 1), dims=(72, 72))
    bad = torch.tensor(starts, dtype=torch.int32, device=device)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        with tt.settings(tune="off", native="never"):
            extras = dict(window_size=(90, 0), dropout_p=0.2, deterministic=deterministic)
            found = variants.with_gradients(variants.ours, call | {name: bad} | extras)
        assert found["out"].isfinite().all()
