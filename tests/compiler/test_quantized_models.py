"""The backend on linears that another library has quantised."""

import importlib.util
from unittest.mock import patch

import accelerate
import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from torchao.float8.inference import Float8MMConfig
from torchao.quantization import Float8Tensor, Int8Tensor, MappingType, PerGroup, PerRow, PerTensor
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs, QuantizeTensorToInt8Kwargs

import torch_tunedops as tt
from tests.compiler.harness import applied, assert_close, declined, rewritten, tensors
from tests.ops.scaled_linear.oracle import error
from torch_tunedops.compiler import backend, layerwise_casting, torchao
from torch_tunedops.ops.scaled_linear.product import SCALED_PRODUCT

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def fp8(weight, grain=None, dtype=E4M3, fast=True, dynamic=True, **rounding):
    """As torchao's configs make it. They refuse a machine with no GPU."""
    grain = grain or PerRow()
    config = QuantizeTensorToFloat8Kwargs(dtype, grain, **rounding) if dynamic else None
    return Float8Tensor.from_hp(weight, dtype, grain, Float8MMConfig(use_fast_accum=fast), act_quant_kwargs=config)


def int8(weight, mapping=MappingType.SYMMETRIC, grain=None, dynamic=True, **others):
    config = QuantizeTensorToInt8Kwargs(PerRow(), mapping) if dynamic else None
    return Int8Tensor.from_hp(weight, grain or PerRow(), act_quant_kwargs=config, **others)


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad(), tt.settings(tune="off"):
        yield


@pytest.fixture
def args(device):
    return tensors(device, (2, 16, 64), (64, 64), (64,), dtype=BF16)


def layer(x, weight, bias):
    return x + F.gelu(F.linear(x, weight, bias))


def through_inductor(function, *args):
    """Return the result, the applied rewrites, and the ops that ran on our kernels."""
    compiled = torch.compile(function, backend="tuned", fullgraph=True, options={"force_rewrites": True})
    with tt.rewrites() as decisions, tt.settings(native="never"), tt.trace() as calls:
        return compiled(*args), applied(decisions), [call.op for call in calls]


@pytest.mark.parametrize("form", [fp8, lambda w: fp8(w, PerTensor()), int8], ids=["rowwise", "per tensor", "int8"])
def test_a_dynamic_torchao_linear_is_taken_over_and_reads_the_weight_it_is_given(args, form):
    x, weight, bias = args
    for small in form(weight), form(-3 * weight):
        got, _, ran = through_inductor(layer, x, small, bias)
        rounded = type(small).from_hp(x, granularity=small.act_quant_kwargs.granularity).dequantize()
        exact, theirs = (layer(y.double(), small.qdata.double() * small.scale, bias.double()) for y in (x, rounded))
        assert ran == ["quantize", "scaled_linear"]
        assert error(got, exact) <= 1.1 * error(theirs.to(BF16), exact)


def test_a_row_of_zeros_stays_finite(args):
    x, weight, bias = args
    x[0, 3] = 0
    assert_close(rewritten(layer)[0](x, fp8(weight), bias)[0, 3], F.gelu(bias), 2**-8)


@pytest.mark.parametrize("form", [fp8, int8])
def test_a_weight_only_linear_keeps_its_numerics_and_gets_the_epilogue(args, form):
    x, weight, bias = args
    compiled, decisions = rewritten(layer)
    with tt.settings(native="never"), tt.trace() as calls:
        got = compiled(x, form(weight, dynamic=False), bias)
    assert (applied(decisions), [call.op for call in calls]) == (["linear + gelu + residual"], ["linear"])
    assert error(got, layer(x, form(weight, dynamic=False), bias).double()) < 2**-7


@pytest.mark.parametrize(
    ("form", "why"),
    [
        (lambda w: fp8(w, PerTensor(), hp_value_ub=0.5), "upper bound"),
        (lambda w: fp8(w, PerTensor(), fast=False), "fast accumulation"),
        (lambda w: fp8(w, dtype=torch.float8_e5m2, dynamic=False), "float8_e5m2"),
        (lambda w: int8(w, MappingType.ASYMMETRIC), "symmetrically"),
        (lambda w: int8(w, grain=PerGroup(32), dynamic=False), "each block"),
        (lambda w: int8(w, act_pre_scale=w[0]), "calibrated"),
    ],
)
def test_an_unknown_form_stays_untouched(args, form, why):
    x, weight, bias = args
    compiled, decisions = rewritten(layer)
    assert torch.equal(compiled(x, form(weight), bias), layer(x, form(weight), bias))
    assert not applied(decisions) and why in declined(decisions)


def test_a_release_of_torchao_with_other_attributes_stays_untouched(args, monkeypatch):
    monkeypatch.setattr(torchao, "unknown_form", lambda weight: weight.renamed)
    x, weight, bias = args
    compiled, decisions = rewritten(layer)
    assert torch.equal(compiled(x, int8(weight), bias), layer(x, int8(weight), bias))
    assert not applied(decisions) and "renamed" in declined(decisions)


@pytest.mark.parametrize("dynamic", [False, True])
def test_scaled_mm_keeps_the_models_rounding_and_gets_the_epilogue(args, dynamic):
    x, weight, bias = args

    def static(x, weight, bias, input_scale, weight_scale):
        rows = (x * (1 / input_scale).to(x.dtype)).reshape(-1, x.shape[2]).to(E4M3).contiguous()
        y = torch._scaled_mm(rows, weight.t(), out_dtype=x.dtype, bias=bias, scale_a=input_scale, scale_b=weight_scale)
        return x + F.gelu(y.reshape((-1, x.shape[1], weight.shape[0])))

    operands = x, weight.to(E4M3), bias, *(x.new_tensor(scale, dtype=torch.float32) for scale in (0.3, 0.7))
    compiled, decisions = rewritten(static, dynamic=dynamic)
    with tt.settings(native="never"), tt.trace() as calls:
        got = compiled(*operands)
    assert (applied(decisions), [x.op for x in calls]) == (["8-bit linear + gelu + residual"], ["scaled_linear"])
    assert error(got, static(*operands).double()) < 2**-7


@pytest.mark.parametrize("asked", [{}, {"use_fast_accum": False}, {"use_fast_accum": True}], ids=str)
def test_scaled_mm_accumulates_fast_only_if_it_is_asked_to(args, asked):
    def product(x, weight, scale):
        return F.gelu(torch._scaled_mm(x, weight.t(), scale, scale, out_dtype=BF16, **asked))

    x, weight, _ = args
    SCALED_PRODUCT.dispatcher.forget()
    with tt.settings(native="never"), patch.object(SCALED_PRODUCT, "describe", wraps=SCALED_PRODUCT.describe) as spy:
        rewritten(product)[0](x[0].to(E4M3), weight.to(E4M3), x.new_ones((), dtype=torch.float32))
    assert SCALED_PRODUCT.describe(*spy.call_args.args).problem.promotes == (not asked.get("use_fast_accum"))


def test_scaled_mm_into_float16_keeps_its_precision_and_its_range(args):
    def product(x, weight, scale):
        return F.relu(torch._scaled_mm(x, weight.t(), scale, scale, out_dtype=torch.float16))

    operands = args[0][0].to(E4M3), args[1].to(E4M3), args[0].new_ones((), dtype=torch.float32)
    compiled, decisions = rewritten(product)
    assert torch.equal(compiled(*operands), product(*operands))
    assert not applied(decisions) and "float16" in declined(decisions)


class FeedForward(torch.nn.Module):
    def __init__(self, device, hook=apply_layerwise_casting):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 32, device=device), torch.nn.Linear(32, 64, False, device)
        hook(self, E4M3, BF16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def test_layerwise_casting_keeps_its_numerics_and_its_weights_and_gets_the_epilogues(device, args):
    model, x = FeedForward(device), args[0]
    before, wanted = list(model.parameters()), model(x)
    got, covers, ran = through_inductor(model, x)
    assert (covers, ran) == (["linear + gelu", "linear + residual"], ["linear", "linear"])
    assert error(got, wanted.double()) < 2**-7
    assert all(a is b and a.dtype == E4M3 for a, b in zip(before, model.parameters(), strict=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(through_inductor(model, x)[0], got)
    assert torch.equal(model(x), wanted)
    assert torch.equal(torch.compile(model, backend="eager")(x), wanted)


def as_traced(module, inputs):
    return module.forward


def traced_for_us(model, **options):
    as_traced.__name__ = backend.tuned.__name__
    return torch.compile(model, backend=as_traced, **options)


def test_layerwise_casting_that_precedes_the_backend_is_one_graph(device, args):
    spec = importlib.util.find_spec("diffusers.hooks.layerwise_casting")
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
    model = torch.nn.Sequential(FeedForward(device, fresh.apply_layerwise_casting), torch.nn.Conv1d(16, 4, 3))
    fresh.apply_layerwise_casting(model[1].to(device), E4M3, BF16)
    layerwise_casting._adapt(fresh.LayerwiseCastingHook)
    assert torch.equal(traced_for_us(model, fullgraph=True)(args[0]), model(args[0]))


@pytest.mark.parametrize("first", [True, False], ids=["offloaded first", "cast first"])
@pytest.mark.parametrize("offload", [apply_group_offloading, accelerate.cpu_offload])
def test_layerwise_casting_works_with_offloading_and_after_an_exception(device, args, offload, first):
    def hook(model, *dtypes):
        options = dict(offload_type="leaf_level") if offload is apply_group_offloading else {}
        steps = [
            lambda: offload(model, torch.device(device), **options),
            lambda: apply_layerwise_casting(model, *dtypes),
        ]
        for step in steps if first else reversed(steps):
            step()

    model, x = FeedForward(device, hook), args[0]
    compiled, wanted = traced_for_us(model), model(x)
    assert torch.equal(compiled(x), wanted)
    with pytest.raises(RuntimeError):
        compiled(x[..., :8])
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    assert torch.equal(model(x), wanted) and torch.equal(compiled(x), wanted)


@pytest.mark.skipif(
    torch.__version__ < "2.16", reason="Dynamo in torch 2.11 guards on the identity of a hooked forward"
)
def test_blocks_with_layerwise_casting_share_one_graph(device, args):
    first, second = (traced_for_us(FeedForward(device), fullgraph=True) for _ in range(2))
    first(args[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        second(args[0])
