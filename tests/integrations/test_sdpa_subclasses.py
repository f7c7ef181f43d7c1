"""The patch with tensors that bring their own attention: `CausalBias`, nested tensors and other subclasses."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor

import torch_tunedops as tt
from tests.ops.attention.oracle import Call, assert_right, noise, pytorch_sdpa, random_call

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors.*prototype")


@pytest.fixture(autouse=True)
def _patched():
    torch.compiler.reset()
    with tt.settings(tune="off"), tt.patch_sdpa():
        yield


def attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def biased(variant, q_len, kv_len):
    """Return a call with a `CausalBias`, and the same call with that mask written out."""
    call = random_call(q_len, kv_len, lead=(1, 2), scale=0.2)
    keep = torch.ones(q_len, kv_len, dtype=torch.bool, device=call.q.device)
    keep = keep.tril(kv_len - q_len if variant is causal_lower_right else 0)
    return call._replace(mask=variant(q_len, kv_len)), call._replace(mask=keep)


@pytest.mark.parametrize(
    "function", [attend, pytorch_sdpa, tt.scaled_dot_product_attention], ids=["patched", "imported before", "ours"]
)
@pytest.mark.parametrize("lengths", [(40, 72), (40, 40)], ids=str)
@pytest.mark.parametrize("variant", [causal_upper_left, causal_lower_right])
def test_causal_bias(variant, lengths, function):
    call, written_out = biased(variant, *lengths)
    assert_right(call.through(function), written_out)


@pytest.mark.parametrize("function", [attend, pytorch_sdpa], ids=["patched", "imported before"])
@pytest.mark.parametrize("variant", [causal_upper_left, causal_lower_right])
def test_causal_bias_compiled(variant, function):
    call, written_out = biased(variant, 40, 72)
    compiled = torch.compile(lambda *args: function(*args, scale=0.2), backend="aot_eager", fullgraph=True)
    assert_right(compiled(*call[:4]), written_out)


def test_the_builtin_stays_overridable_in_a_process_that_patches_first():
    """If it did not, a compiled call would read a `CausalBias` as an ordinary mask."""
    code = (
        "import torch, torch_tunedops as tt; tt.patch_sdpa(); "
        "listed = torch.overrides.get_overridable_functions()[torch.nn.functional]; "
        "assert torch._C._nn.scaled_dot_product_attention in listed"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_a_bias_that_means_is_causal_runs_on_our_kernels():
    with tt.settings(native="never"):
        for call, written_out in (biased(causal_upper_left, 40, 72), biased(causal_lower_right, 40, 40)):
            assert_right(call.through(attend), written_out)


def test_a_bias_with_is_causal_raises_as_in_pytorch():
    with pytest.raises(ValueError, match="causal"):
        biased(causal_upper_left, 40, 72)[0]._replace(causal=True).through(attend)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors(layout):
    samples = [[noise(length, 2, 64, seed=length + i) for length in (5, 9)] for i in range(3)]
    nested = [torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2) for parts in samples]
    if layout == torch.strided:  # PyTorch takes no other on a CPU.
        nested = [x.contiguous() for x in nested]
    with tt.trace() as calls:
        out = attend(*nested)
    assert "nested" in calls[0].reason
    for result, *operands in zip(out.unbind(), *samples, strict=True):
        assert_right(result, Call(*(x.transpose(0, 1) for x in operands)))


@pytest.mark.parametrize("name", "qkv")
def test_a_subclass_keeps_its_type_and_sees_the_call(name):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    call = random_call()
    with tt.trace() as calls:
        out = call._replace(**{name: getattr(call, name).as_subclass(Watched)}).through(attend)
    assert type(out) is Watched
    assert pytorch_sdpa in seen
    assert "subclass" in calls[0].reason
    assert_right(out.as_subclass(torch.Tensor), call)


def test_a_wrapper_subclass():
    first, second = random_call(), random_call(seed=1)
    out = attend(*map(TwoTensor, first[:3], second[:3]))
    assert_right(out.a, first)
    assert_right(out.b, second)
