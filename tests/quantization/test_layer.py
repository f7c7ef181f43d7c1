"""A converted layer among PyTorch's own features."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn

import torch_tunedops as tt
from tests.integrations import tiny_models, tiny_pipelines
from tests.integrations.checks import distance, served
from tests.quantization import models
from tests.quantization.layers import DTYPES, WIDTH, mlp, quantized_mlp, rows, run, snapshot
from torch_tunedops.quantization import layer


def test_our_kernels_give_nearly_the_models_result(precision, device):
    x = rows(device)
    with tt.settings(native="never", tune="off"), tt.trace() as calls:
        result = run(quantized_mlp(precision, device), x)
    assert served(calls)["scaled_linear"] == 2
    assert result.dtype == x.dtype
    assert 0 < distance(result, mlp(device)(x)) < {"fp8": 0.07, "int8": 0.02}[precision]


def test_each_row_has_its_own_scale(precision, monkeypatch):
    monkeypatch.setattr(layer, "_ENTRIES_AT_ONCE", 50 * WIDTH)
    linear = nn.Linear(WIDTH, WIDTH)
    with torch.no_grad():
        linear.weight.mul_(torch.logspace(-4, 6, WIDTH)[:, None])[7] = 0
    weight = linear.weight.detach().clone()
    tt.quantize(linear, precision)
    assert (linear.weight.dtype, linear.weight_scale.dtype) == (DTYPES[precision], torch.float32)
    assert ((linear.dequantize() - weight).norm(dim=1) <= 0.04 * weight.norm(dim=1)).all()
    assert run(linear, rows(dtype=torch.float32), products=1).isfinite().all()


def test_each_old_weight_is_freed_before_the_next_is_rounded(monkeypatch):
    model, alive, quantized = mlp(), [], layer.quantized
    old = [weakref.ref(model[index].weight.untyped_storage()) for index in (0, 2)]
    monkeypatch.setattr(layer, "quantized", lambda *x: alive.append([bool(y()) for y in old]) or quantized(*x))
    tt.quantize(model)
    assert alive == [[True, True], [False, True]]
    assert old[1]() is None


@pytest.mark.gpu
def test_the_gpus_memory_is_halved_without_a_second_copy(precision):
    start = torch.cuda.memory_allocated()
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(16)))
    size = torch.cuda.memory_allocated() - start
    torch.cuda.reset_peak_memory_stats()
    tt.quantize(model, precision)
    assert torch.cuda.max_memory_allocated() - start < 1.15 * size
    assert torch.cuda.memory_allocated() - start < 0.51 * size


def test_the_module_and_its_hooks_are_kept():
    model, seen = mlp(), []
    first = model[0]
    first.register_forward_hook(lambda module, args, output: seen.append(module))
    tt.quantize(model)
    run(model, rows())
    assert seen == [first] and model[0] is first and isinstance(first, nn.Linear)
    assert "precision=fp8" in repr(model)


def test_dynamo_sees_one_call_of_the_op_for_each_layer(precision):
    model, graphs = quantized_mlp(precision), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert torch.equal(run(compiled, rows()), run(model, rows()))
    calls = [node.target for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert calls == [torch.ops.tuned.scaled_linear, torch.nn.functional.gelu, torch.ops.tuned.scaled_linear]


def test_a_model_that_was_compiled_before_is_compiled_again():
    model = mlp()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    run(compiled, rows(), products=0)
    tt.quantize(model)
    assert torch.equal(run(compiled, rows()), run(model, rows()))


def test_it_exports(precision):
    model = quantized_mlp(precision)
    assert torch.equal(run(torch.export.export(model, (rows(),)).module(), rows()), run(model, rows()))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_backend_compiles_it(precision, mode):
    model, x = quantized_mlp(precision, "cuda"), rows("cuda")
    torch.compiler.reset()
    compiled = torch.compile(model, backend="tuned", mode=mode, fullgraph=True)
    with tt.settings(native="race", tune="off"), torch.no_grad():
        assert max(distance(compiled(x), model(x)) for _ in range(3)) < 0.05


def test_autocast(precision, device):
    model, x = quantized_mlp(precision, device, torch.float32), rows(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result = run(model, x)
    assert result.dtype == torch.bfloat16 and distance(result, run(model, x)) < 0.05


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.float, torch.float32),
        (lambda model: model.to("cpu", torch.float16), torch.float16),
        (lambda model: model.type(torch.float32), torch.float32),
        (nn.Module.share_memory, torch.bfloat16),
    ],
)
def test_a_cast_reaches_only_the_bias(precision, cast, dtype):
    model = quantized_mlp(precision)
    before, expected = snapshot(model[2]), run(model, rows())
    cast(model)
    assert snapshot(model[2]) == before
    assert model[0].bias.dtype == model[2].compute_dtype == dtype
    assert distance(run(model, rows(dtype=dtype)), expected) < 0.05


def test_it_moves_to_another_device_and_back(precision, device):
    model = quantized_mlp(precision)
    before = snapshot(model)
    assert all(x.device.type == device for x in model.to(device).state_dict().values())
    run(model, rows(device))
    assert snapshot(model.cpu()) == before
    assert all(x.is_meta for x in model.to("meta").state_dict().values())
    assert not model.requires_grad_(True)[0].weight.requires_grad


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_the_same_and_apart(precision, duplicate):
    model = quantized_mlp(precision)
    other = duplicate(model)
    assert type(other[0].weight) is type(model[0].weight) and other[0].weight.data_ptr() != model[0].weight.data_ptr()
    assert torch.equal(run(other, rows()), run(model, rows()))


def test_asking_for_all_gradients_gives_those_that_exist(precision):
    model = mlp()
    with torch.inference_mode():
        tt.quantize(model, precision)
    for parameter in model.requires_grad_(True).parameters():
        parameter.requires_grad = True
    x, exact = rows().requires_grad_(), rows().requires_grad_()
    model(x).sum().backward()
    mlp()(exact).sum().backward()
    assert [name for name, x in model.named_parameters() if x.grad is not None] == ["0.bias"]
    assert distance(x.grad, exact.grad) < 0.1


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.weight.data.add_(1),
        lambda x: x.weight.data.float(),
        lambda x: x.weight.data.copy_(torch.zeros(x.weight.shape)),
        lambda x: setattr(x.weight, "data", torch.zeros(x.weight.shape)),
        lambda x: setattr(x, "weight", nn.Parameter(torch.zeros(x.weight.shape))),
    ],
)
def test_treating_the_weight_as_an_ordinary_one_raises(precision, misuse):
    model = quantized_mlp(precision)
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=r"8-bit|quantised layer"):
        misuse(model[0])
    assert snapshot(model) == before


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_a_denoiser_runs(name, device, any_width):
    model, inputs = tiny_models.denoiser(name, device, torch.bfloat16)
    exact = run(model, **inputs, products=0)[0]
    result = run(model, **inputs, products=len(tt.quantize(model)))[0]
    assert model.dtype == result.dtype == torch.bfloat16
    assert distance(result, exact) < 0.15


@pytest.mark.parametrize("build", [models.t5, models.llama])
def test_a_language_model_runs(build, precision, any_width):
    model, tokens = tiny_models.randomised(build(), "cpu", torch.bfloat16), torch.arange(6)[None]
    exact = run(model, tokens, products=0)[0]
    assert distance(run(model, tokens, products=len(tt.quantize(model, precision)))[0], exact) < 0.3


def test_the_models_dtype_is_not_that_of_an_8_bit_first_parameter(any_width):
    model = models.llama().bfloat16()
    del model.model.embed_tokens
    tt.quantize(model)
    assert next(model.parameters()).dtype == torch.float8_e4m3fn and model.dtype == torch.bfloat16


def test_a_pipeline_is_cast(device, any_width):
    pipe = tiny_pipelines.pipeline("flux", device, torch.float32)
    count, exact = len(tt.quantize(pipe.transformer)), tiny_pipelines.generate("flux", pipe)
    result = run(tiny_pipelines.generate, "flux", pipe.to(torch.bfloat16), products=count * tiny_pipelines.STEPS)
    assert pipe.transformer.dtype == torch.bfloat16 and distance(result, exact) < 0.1
