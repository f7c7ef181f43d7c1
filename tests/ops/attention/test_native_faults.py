"""PyTorch's kernels get only the calls that they are right for, and only where PyTorch itself would run them."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.cross_compile import ARCHES
from tests.ops.attention.oracle import formula, noise, pytorch_sdpa, random_call
from tests.ops.attention.test_fallbacks import assert_close
from tests.subprocesses import ROOT
from torch_tunedops.arch import lookup
from torch_tunedops.ops.attention import native, native_lse
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.with_lse import WITH_LSE
from torch_tunedops.tuning.contract import NATIVE

MISALIGNED = {name: layouts.ALL[name] for name in ("odd row stride", "one element in")}
BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    *(pytest.param(x, marks=pytest.mark.gpu) for x in (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)),
]


@pytest.fixture(autouse=True)
def pytorch_serves():
    with tt.settings(native="always"):
        yield


class FusedCalls(TorchDispatchMode):
    """Collects the arguments of PyTorch's fused kernels."""

    def __init__(self):
        super().__init__()
        self.arguments = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "_scaled_dot_product" in op.name():
            self.arguments.append((*args, *(kwargs or {}).values()))
        return op(*args, **kwargs or {})


def is_aligned(x):
    return all(offset % 16 == 0 for offset in (x.data_ptr(), *(s * x.element_size() for s in x.stride()[:-1])))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", MISALIGNED)
@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_misaligned_rows_are_copied_first(name, layout, backend, device, monkeypatch):
    if name == "mask" and backend == SDPBackend.FLASH_ATTENTION and device == "cuda":
        pytest.skip("FlashAttention takes no mask")
    call = random_call(lead=(2, 2), mask=noise(2, 2, 40, 72) if name == "mask" else None)
    call = call._replace(**{name: MISALIGNED[layout](getattr(call, name))})
    given = []
    monkeypatch.setattr(native, "pytorch_sdpa", lambda *args, **kw: given.extend(args) or pytorch_sdpa(*args, **kw))
    with sdpa_kernel(backend):
        assert_close(call.through(tt.scaled_dot_product_attention), formula(call))
        call.q.requires_grad_()
        grad = MISALIGNED[layout](noise(2, 2, 40, 64, seed=9))
        (found,) = torch.autograd.grad(call.through(tt.scaled_dot_product_attention), call.q, grad)
    assert_close(found, torch.autograd.grad(formula(call), call.q, grad.double())[0])
    assert given and all(is_aligned(x) for x in given if torch.is_tensor(x))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", MISALIGNED)
def test_so_are_rows_that_a_compiled_graph_misaligns(layout):
    def cut(wide):
        x = wide[..., :64] if layout == "odd row stride" else wide.flatten()[1 : 1 + 4 * 40 * 64].view(2, 2, 40, 64)
        return x, x, x

    wide = noise(2, 2, 40, 65).requires_grad_()
    out = torch.compile(lambda x: torch.ops.tuned.flash_attn(*cut(x * 2)), fullgraph=True)(wide)
    exact = pytorch_sdpa(*cut(wide.double() * 2))
    assert_close(out, exact)
    grad = noise(*out.shape, seed=9)
    found, wanted = (torch.autograd.grad(x, wide, grad.to(x.dtype))[0] for x in (out, exact))
    assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_right_whatever_strides_an_earlier_gradient_had(compiled, device):
    call = random_call(48, 80, lead=(2, 3)).map(torch.Tensor.requires_grad_)
    grad = noise(2, 3, 48, 64, seed=9)
    exact = torch.autograd.grad(formula(call), call[:3], grad.double())
    torch.autograd.grad(call.through(pytorch_sdpa), call[:3], layouts.ALL["SBHD"](grad))  # Other code, before ours.

    for order in [(0, 2, 1, 3), (0, 1, 2, 3), (1, 0, 2, 3)]:

        def attend(q, k, v, order=order):
            return torch.ops.tuned.flash_attn(q, k, v).permute(order).contiguous() * 1

        if compiled:
            attend = torch.compile(attend, backend="tuned" if device == "cuda" else "aot_eager", fullgraph=True)
        found = torch.autograd.grad(attend(*call[:3]), call[:3], grad.permute(order).contiguous())
        for actual, wanted in zip(found, exact, strict=True):
            assert_close(actual, wanted)


def test_a_fused_backward_gets_its_gradient_with_the_outputs_strides():
    call = random_call(lead=(2, 3)).map(torch.Tensor.requires_grad_)
    out = call.through(tt.scaled_dot_product_attention)
    with FusedCalls() as fused:
        out.backward(layouts.ALL["SBHD"](torch.ones_like(out)))
    assert [args[0].stride() for args in fused.arguments] == [out.stride()]


def test_pytorch_says_which_kernel_it_would_run(device):
    def ask(call):
        return native.chosen_backend(torch.device(device), call.map(lambda x: x.to("meta"))[:4], False, False)

    call = random_call()
    assert ask(call) == SDPBackend(torch._fused_sdp_choice(*call[:3])) != SDPBackend.MATH
    with sdpa_kernel(SDPBackend.MATH):
        assert ask(call) == SDPBackend.MATH


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION])
def test_a_gpu_without_a_fused_kernel_starts_from_ours(backend, monkeypatch):
    monkeypatch.setattr(native, "can_ask", lambda arch, device: True)
    monkeypatch.setattr(native, "chosen_backend", lambda *call, **options: backend)
    arch, call = ARCHES["gfx1100"], random_call(4096, 4096).map(lambda x: x.to("meta"))
    described = FLASH_ATTN.task_on(arch, call.q.device, *call)
    unfused = backend == SDPBackend.MATH
    assert (NATIVE not in described.defaults()) == unfused
    assert (lookup(arch, "flash_attn", described.key())[0].implementation == "portable") == unfused


@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_cudnn_competes_only_where_pytorch_prefers_it(backend, monkeypatch):
    monkeypatch.setattr(native_lse, "can_ask", lambda arch, device: True)
    monkeypatch.setattr(native_lse, "chosen_backend", lambda *call, **options: backend)
    q, mask = torch.empty(1, 2, 256, 64, dtype=torch.float16, device="meta"), torch.empty(256, dtype=torch.bool)
    described = WITH_LSE.task_on(ARCHES["sm90"], q.device, *AttentionArgs(q, q, q, mask.to("meta"), bottom_right=False))
    assert (NATIVE in described.defaults()) == (backend == SDPBackend.CUDNN_ATTENTION)


DEMOTED = """
import torch, torch_tunedops as tt
from torch_tunedops.ops.attention import training
training.LEAST_FLOPS = 0
q = torch.randn(2, 4, 512, 64, device="cuda", dtype=torch.float16, requires_grad=True)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, tt.trace() as calls:
    for mask in (None, torch.rand(2, 1, 1, 512, device="cuda") > 0.1):
        tt.scaled_dot_product_attention(q, q, q, mask).sum().backward()
assert [x.source for x in calls] == ["search"] * 4, calls
assert not [event.key for event in profile.key_averages() if "cudnn" in event.key]
"""


@pytest.mark.gpu
def test_no_search_runs_a_cudnn_that_is_demoted(tmp_path):
    variables = os.environ | {"TORCH_CUDNN_SDPA_DEPRIORITIZED": "1", "TUNEDOPS_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", DEMOTED], env=variables, cwd=ROOT, check=True, timeout=300)


def test_a_mask_whose_keys_lie_apart_reaches_a_fused_kernel_in_rows_and_without_its_repeats(device):
    query, key, value = (torch.randn(2, 4, 16, 32, device=device).half() for _ in range(3))
    bias = torch.randn(16, 16, 4, device=device).half().permute(2, 0, 1).expand(2, -1, -1, -1)
    with FusedCalls() as fused:
        out = native.attention(query, key, value, bias, 0.0, False, None, False)
    (mask,) = [x for x in fused.arguments[0][3:] if isinstance(x, torch.Tensor)]
    assert mask.stride() == (0, 256, 16, 1)
    torch.testing.assert_close(out, pytorch_sdpa(query, key, value, bias.contiguous()))


def test_aligning_a_mask_does_not_tie_an_export_to_some_lengths(device):
    class Attend(torch.nn.Module):
        def forward(self, x, mask):
            return native.attention(x, x, x, mask, 0.0, False, None, False)

    def call(length):
        return torch.randn(1, 2, length, 16, device=device), torch.randn(length, length, device=device)

    length = torch.export.Dim("length", max=999)
    program = torch.export.export(Attend(), call(8), dynamic_shapes=({2: length}, {0: length, 1: length}))
    x, mask = call(7)
    torch.testing.assert_close(program.module()(x, mask), pytorch_sdpa(x, x, x, mask))
