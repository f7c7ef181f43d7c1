"""`FlopCounterMode` counts an op as it counts PyTorch's equivalent."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.ops.samples import SAMPLES, Sample, kernels

PRODUCTS = [
    SAMPLES["matmul"],
    Sample.of("matmul", a=(2, 1, 5, 8), b=(3, 8, 6)),
    Sample.of("matmul", a=(8,), b=(8, 6)),
    SAMPLES["linear"],
    Sample.of("linear", input=(5, 8), weight=(6, 8)),
    SAMPLES["flash_attn"],
    Sample.of("flash_attn", query=(2, 5, 16), key=(2, 6, 16), value=(2, 6, 32), is_causal=True),
]
each_product = pytest.mark.parametrize("sample", PRODUCTS, ids=lambda x: f"{x.op}{list(x.shapes.values())[:2]}")


@pytest.fixture(autouse=True)
def _untuned():
    with tt.settings(tune="off"):
        yield


def count(function, tensors):
    with FlopCounterMode(display=False) as counter:
        out = function(*tensors)
        if out.requires_grad:
            out.backward(torch.ones_like(out))
    return counter.get_total_flops()


@each_product
@pytest.mark.parametrize(
    ("native", "mode"), [("never", contextlib.nullcontext), ("always", torch.no_grad), ("never", torch.inference_mode)]
)
def test_forward(sample, native, mode):
    with tt.settings(native=native), mode():
        assert count(sample.ours, sample.tensors()) == count(sample.theirs, sample.tensors()) > 0


@each_product
@pytest.mark.parametrize("trained", [1, 2], ids=["frozen weight", "both"])
def test_backward(sample, trained):
    tensors = [x.requires_grad_(index < trained) for index, x in enumerate(sample.tensors())]
    # Not every release counts the fused kernel for CPUs. The formulas do not depend on who serves the private ops.
    with sdpa_kernel(SDPBackend.MATH), tt.settings(native="always"):
        assert count(sample.ours, tensors) == count(sample.theirs, tensors) > 0


@each_product
def test_a_dtype_that_goes_to_pytorch(sample):
    tensors = [x.double() for x in sample.tensors()]
    with sdpa_kernel(SDPBackend.MATH):
        assert count(sample.ours, tensors) == count(sample.theirs, tensors) > 0


def test_the_other_ops_count_nothing_as_in_pytorch():
    for sample in (x for x in SAMPLES.values() if x not in PRODUCTS):
        with tt.settings(native="always"):
            assert count(sample.ours, sample.tensors()) == count(sample.theirs, sample.tensors()) == 0


def test_the_patched_function_on_its_first_call(tmp_path):
    """The search's own products are not the model's."""
    tensors = Sample.of("flash_attn", query=(1, 2, 5, 16), key=(1, 2, 6, 16), value=(1, 2, 6, 16)).tensors()
    with sdpa_kernel(SDPBackend.MATH):
        expected = count(F.scaled_dot_product_attention, tensors)
    with tt.settings(tune="quick", native="never", cache_dir=tmp_path), tt.patch_sdpa(), tt.trace() as calls:
        assert count(F.scaled_dot_product_attention, tensors) == expected > 0
    assert (kernels(calls), calls[0].source) == (["flash_attn"], "search")
