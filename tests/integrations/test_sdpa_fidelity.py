"""Programs that work with PyTorch's function, and depend on more than its values, work with ours."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right, noise, pytorch_sdpa, random_call
from torch_tunedops.ops.attention.op import FLASH_ATTN


@pytest.fixture(autouse=True)
def _patched():
    torch.compiler.reset()
    with tt.settings(tune="off"), tt.patch_sdpa():
        yield


def attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


class Residual(torch.nn.Module):
    def forward(self, x):
        return attend(x, x, x) + x


class Selected(torch.nn.Module):
    def forward(self, x, keep):
        return Residual()(x[keep])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_exported_for_inference_still_gives_right_gradients(compiled):
    x = noise(1, 2, 24, 64)
    program = torch.export.export(Residual(), (x,)).run_decompositions()
    assert "_flash_attn_infer" in str(program.graph)
    module = torch.compile(program.module(), backend="aot_eager") if compiled else program.module()
    ours, exact = x.clone().requires_grad_(), x.double().requires_grad_()
    module(ours).sum().backward()
    (pytorch_sdpa(exact, exact, exact) + exact).sum().backward()
    assert (ours.grad - exact.grad).norm() < 2 * torch.finfo(x.dtype).eps * exact.grad.norm()


def test_an_export_that_no_kernel_of_ours_can_serve_does_not_name_us():
    program = torch.export.export(Residual(), (noise(1, 2, 24, 64, dtype=torch.float64),)).run_decompositions()
    assert not [node for node in program.graph.nodes if "tuned" in str(node.target)]


def test_a_batch_size_that_depends_on_data_exports(device):
    x, keep = noise(3, 2, 24, 64), torch.tensor([True, False, True], device=device)
    module = torch.export.export(Selected(), (x, keep)).run_decompositions().module()
    for chosen in (keep, ~keep):
        assert torch.equal(module(x, chosen), Selected()(x, chosen))


@pytest.mark.parametrize("native", ["never", "always"])
@pytest.mark.parametrize("lead", [(), (1,), (1, 1)], ids=["3-D", "4-D", "5-D"])
def test_the_result_can_be_viewed_as_pytorchs_can(lead, native):
    x = noise(*lead, 24, 4, 64).transpose(-2, -3)
    with tt.settings(native=native):
        assert attend(x, x, x).stride()[-3:] == pytorch_sdpa(x, x, x).stride()[-3:]


def test_a_result_of_pytorchs_keeps_its_own_layout():
    x, wide = noise(1, 24, 4, 64).transpose(1, 2), noise(1, 24, 4, 520).transpose(1, 2)
    assert attend(x, x, wide).stride() == pytorch_sdpa(x, x, wide).stride()


def test_asking_for_the_math_backend_gets_it():
    call = random_call()
    with sdpa_kernel(SDPBackend.MATH), tt.trace() as calls:
        assert torch.equal(call.through(attend), call.through(pytorch_sdpa))
    assert "math" in calls[0].reason


def test_a_race_against_a_hobbled_pytorch_has_a_key_of_its_own():
    call = random_call(lead=(2, 2))
    usual = FLASH_ATTN.task(*call).key()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        assert FLASH_ATTN.task(*call).key() != usual
    assert FLASH_ATTN.task(*call.map(lambda x: x[None])).key() != usual
    assert FLASH_ATTN.task(*call._replace(k=call.k[:1], v=call.v[:1])).key() != usual


def test_a_subclass_recognises_the_function_by_either_name():
    class Answering(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention and func is pytorch_sdpa:
                return "recognised"
            return super().__torch_function__(func, types, args, kwargs)

    call = random_call()
    assert attend(call.q.as_subclass(Answering), call.k, call.v) == "recognised"
    assert F.scaled_dot_product_attention is tt.scaled_dot_product_attention


def test_a_function_mode_recognises_the_call_and_our_kernel_still_runs():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    call = random_call()
    with tt.settings(native="never"), Watching():
        out = call.through(attend)
    assert seen.count(F.scaled_dot_product_attention) == 1
    assert_right(out, call)


def test_a_dispatch_mode_and_the_profiler_see_the_op():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    call = random_call()
    with Watching():
        call.through(attend)
    assert seen == [torch.ops.tuned._flash_attn_infer.default]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call.through(attend)
    assert "tuned::flash_attn" in {event.key for event in profile.key_averages()}


@pytest.mark.parametrize("odd", [{"dropout_p": None}, {"is_causal": None}, {"is_causal": 1}, {"scale": "a"}], ids=str)
def test_a_scalar_of_the_wrong_type_is_a_type_error(odd):
    with pytest.raises(TypeError, match=next(iter(odd))):
        attend(*random_call()[:3], **odd)
