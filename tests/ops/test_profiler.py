"""A call shows once in `torch.profiler`, as `tuned::<op>`, and its GPU kernels say what they are."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import torch_tunedops as tt
from tests.ops.samples import SAMPLES, Sample

tuned = torch.ops.tuned
each_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


@pytest.fixture(autouse=True)
def _pytorchs_kernels():
    """The names do not depend on the kernel, and the interpreter is slow to profile."""
    with tt.settings(tune="off", native="always"):
        yield


def shown(function, *args):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function(*args)
    names = [event.name for event in profiler.events()]
    return collections.Counter(name for name in names if name.startswith("tuned::") and "::_" not in name)


@each_op
def test_eager_and_as_a_graph_calls_it(sample):
    once = {f"tuned::{sample.op}": 1}
    assert shown(sample.ours, *sample.tensors()) == once
    assert shown(sample.ours, *(x.requires_grad_() for x in sample.tensors())) == once
    assert shown(sample.private, *sample.tensors()) == once
    with torch.inference_mode():
        assert shown(sample.private, *sample.tensors()) == once


def test_patched_and_compiled():
    def block(x, weight):
        return tuned.linear(F.scaled_dot_product_attention(x, x, x), weight, activation="gelu")

    x, weight = Sample.of("flash_attn", x=(1, 2, 5, 16), weight=(8, 16)).tensors()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    with tt.patch_sdpa():
        compiled(x, weight.requires_grad_())
        assert shown(block, x, weight) == shown(compiled, x, weight) == {"tuned::flash_attn": 1, "tuned::linear": 1}


def test_a_backward_pass():
    sample = SAMPLES["rms_norm"]
    out = sample.ours(*(x.requires_grad_() for x in sample.tensors()))
    assert shown(out.sum().backward) == {"tuned::rms_norm_backward": 1}


@pytest.mark.gpu
@each_op
def test_gpu_kernels(sample):
    word = {"flash_attn": "tuned_attention", "matmul": "tuned_matmul", "linear": "tuned_matmul"}
    word |= {
        "rope": "tuned_rope",
        "rms_norm": "tuned_norm",
        "layer_norm": "tuned_norm",
        "group_norm": "tuned_group_norm",
    }
    tensors = sample.tensors()
    with tt.settings(native="never"):
        sample.ours(*tensors)
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            sample.ours(*tensors)
            torch.cuda.synchronize()
    names = [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert any(word.get(sample.op, "tuned_elementwise") in name for name in names), names
