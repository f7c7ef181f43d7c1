"""The op's contract with PyTorch: schema, layouts, errors, empty calls and autocast."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.oracle import Call, as_mask, assert_right, holes, noise, pytorch_sdpa, random_call, same_bits
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.tuning.contract import NATIVE

pytestmark = pytest.mark.usefixtures("untuned")
flash_attn = torch.ops.tuned.flash_attn


@pytest.mark.parametrize("kind", ["plain", "masked", "gradients"])
def test_opcheck(kind):
    call = random_call(9, 12, lead=(2, 2), dtype=torch.float32 if kind == "gradients" else torch.float16)
    call = call.map(lambda x: layouts.ALL["BSHD"](x).requires_grad_(kind == "gradients"))
    if kind == "masked":
        call = call._replace(mask=holes(2, 1, 1, 12), causal=True, scale=0.3)
    torch.library.opcheck(flash_attn.default, (*call[:4], 0.0, call.causal), {"scale": call.scale})
    if kind != "gradients":
        torch.library.opcheck(torch.ops.tuned._flash_attn_infer.default, tuple(call))


def _layout_cases(stores):
    for lead, q_len in [((2, 2), 5), ((1, 2), 5), ((2, 1), 1)]:
        call = random_call(q_len, 6, lead=lead)
        yield from (call._replace(q=store(call.q)) for store in stores.values())
    call = random_call(5, 6, lead=(2, 2)).map(layouts.ALL["BSHD"])
    yield from (call._replace(q=q) for q in (call.q[:1], call.q[0], call.q[0, 0], call.q[:, :1].expand_as(call.q)))
    yield call._replace(k=call.k[:, :1], v=call.v[:, :1], gqa=True)
    yield call._replace(q=call.q[:, :, :0])
    yield call._replace(mask=holes(2, 1, 1, 6))
    yield call.map(lambda x: x[None])
    yield random_call(5, 6, lead=(2, 2), dim=72, v_dim=32).map(layouts.ALL["BSHD"])


@pytest.mark.parametrize("native", ["never", "always"])
def test_real_and_fake_strides_agree(native):
    for call in _layout_cases(layouts.ALL):
        with tt.settings(native=native):
            real = call.through(flash_attn)
        with FakeTensorMode() as mode:
            fake = Call(*(mode.from_tensor(x) if torch.is_tensor(x) else x for x in call)).through(flash_attn)
        assert_right(real, call)
        assert (real.shape, real.dtype, real.device) == (fake.shape, fake.dtype, fake.device)
        # The stride of a dim with one entry addresses nothing.
        placed = [dim for dim in range(real.dim()) if real.shape[dim] > 1]
        assert [real.stride(d) for d in placed] == [fake.stride(d) for d in placed], (call.q.shape, call.q.stride())


def test_meta_tensors():
    out = random_call(5, 6, v_dim=32).map(lambda x: x.to("meta")).through(flash_attn)
    assert (out.shape, out.device.type) == ((1, 1, 5, 32), "meta")


BAD_CALLS = {
    "rank 1": (lambda c: c._replace(q=c.q[0, 0, 0]), RuntimeError, "query"),
    "key dtype": (lambda c: c._replace(k=c.k.bfloat16()), RuntimeError, "key"),
    "value dtype": (lambda c: c._replace(v=c.v.double()), RuntimeError, "value"),
    "integers": (lambda c: c.map(torch.Tensor.long), RuntimeError, "query"),
    "key device": (lambda c: c._replace(k=c.k.to("meta")), RuntimeError, "key"),
    "head dim": (lambda c: c._replace(k=c.k[..., :32]), RuntimeError, "key"),
    "key heads": (lambda c: c._replace(k=c.k[:, :2]), RuntimeError, "key.*enable_gqa"),
    "value heads": (lambda c: c._replace(v=c.v[:, :3]), RuntimeError, "value"),
    "groups": (lambda c: c._replace(k=c.k[:, :3], gqa=True), RuntimeError, "key"),
    "no heads": (lambda c: c.map(lambda x: x[0, 0])._replace(gqa=True), IndexError, "enable_gqa"),
    "mask dtype": (lambda c: c._replace(mask=holes(5, 6).int()), RuntimeError, "attn_mask"),
    "mask shape": (lambda c: c._replace(mask=holes(5, 7)), RuntimeError, "attn_mask"),
    "mask rank": (lambda c: c._replace(mask=holes(2, 1, 1, 5, 6)), RuntimeError, "attn_mask"),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["kernel", "fallback"])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_errors_have_pytorchs_type_and_name_the_argument(name, dtype):
    spoil, error, message = BAD_CALLS[name]
    call = spoil(random_call(5, 6, lead=(1, 4), dtype=dtype))
    with pytest.raises(error, match=message):
        call.through(flash_attn)
    with pytest.raises(error):
        call.map(lambda x: x if x.is_meta else x.cpu())._replace(
            mask=None if call.mask is None else call.mask.cpu()
        ).through(pytorch_sdpa)


def test_errors_that_pytorch_may_miss():
    call = random_call(5, 6)
    with pytest.raises(RuntimeError, match="value"):
        call._replace(v=call.v[:, :, :5]).through(flash_attn)
    for p in (-0.1, 1.5, float("nan")):
        with pytest.raises(RuntimeError, match="dropout_p"):
            call.through(flash_attn, p)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["kernel", "fallback"])
@pytest.mark.parametrize("sizes", [(0, 2, 5, 6), (2, 0, 5, 6), (2, 2, 0, 6), (2, 2, 5, 0), (2, 2, 0, 0)], ids=str)
def test_empty_calls(sizes, dtype):
    for mask in (None, holes(1, sizes[3])):
        out = random_call(*sizes[2:], lead=sizes[:2], dtype=dtype, mask=mask).through(flash_attn)
        assert out.shape == (*sizes[:3], 64)
        assert not out.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["kernel", "fallback"])
def test_an_empty_batch_broadcasts(dtype):
    call = random_call(5, 6, dtype=dtype)
    assert call._replace(k=call.k[:0], v=call.v[:0]).through(flash_attn).shape == (0, 1, 5, 64)


@pytest.mark.usefixtures("ours_only")
def test_calls_of_one_shape_do_not_share_a_plan():
    call = random_call(lead=(1, 2))
    variants = [call._replace(**{name: layouts.one_element_in(getattr(call, name))}) for name in "qkv"]
    variants += [call.map(layouts.ALL["BSHD"]), call._replace(causal=True), call._replace(scale=0.5)]
    masks = [holes(1, 72), as_mask(holes(1, 72), torch.float16), as_mask(holes(40, 72), torch.float16)]
    variants += [call._replace(mask=mask) for mask in [*masks, layouts.one_element_in(masks[-1])]]
    for each in [call, *variants]:
        assert_right(each.through(flash_attn), each)


@pytest.mark.parametrize(("scale", "masked"), list(itertools.product([None, 0.0, -0.2], [False, True])))
def test_pytorchs_kernel_keeps_the_contract_when_it_wins(scale, masked):
    call = random_call(causal=True, scale=scale, mask=holes(72) if masked else None)
    with dispatcher.force(NATIVE):
        assert_right(call.through(flash_attn), call)


@pytest.mark.usefixtures("ours_only")
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 128)], ids=str)
def test_autocast_takes_mixed_inputs_to_the_ambient_dtype(device, dtype, dim):
    call = random_call(dtype=torch.float32, dim=dim, mask=noise(1, 72, dtype=torch.float32).expand(40, 72))
    call = call._replace(k=call.k.half(), v=call.v.bfloat16())
    with torch.autocast(device, dtype):
        out = call.through(flash_attn)
    cast = call.map(lambda x: x.to(dtype))._replace(mask=call.mask[:1].to(dtype))
    assert_right(out, cast)
    assert same_bits(out, cast.through(flash_attn))


def test_autocast_leaves_float64_and_bool_alone_and_keeps_gradients(device):
    wide = random_call(dtype=torch.float64, mask=holes(1, 72))
    trained = random_call(dtype=torch.float32).map(torch.Tensor.requires_grad_)
    with torch.autocast(device, torch.bfloat16):
        assert wide.through(flash_attn).dtype == torch.float64
        out = trained.through(flash_attn)
    assert out.dtype == torch.bfloat16
    assert all(x.dtype == torch.float32 and x.any() for x in torch.autograd.grad(out.sum(), trained[:3]))


@pytest.mark.usefixtures("ours_only")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_reach_the_kernels_when_gradients_are_off(mode):
    call = random_call().map(torch.nn.Parameter)
    with mode():
        out = call.through(tt.scaled_dot_product_attention)
    assert not out.requires_grad
    assert_right(out, call)


@pytest.mark.usefixtures("ours_only")
def test_a_lazily_negated_view():
    call = random_call()
    assert_right(call._replace(v=torch._neg_view(-call.v)).through(flash_attn), call)
