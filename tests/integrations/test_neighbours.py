"""LoRA, offloading and float8 linears keep working on a model that is patched or compiled."""

import pytest
import torch

import torch_tunedops as tt
from tests.integrations import tiny_pipelines
from tests.integrations.checks import (
    WAYS,
    assert_as_accurate,
    distance,
    only_our_kernels,
    require,
    served,
    through_our_ops,
    without_cudnn,
)
from tests.integrations.tiny_models import denoiser, denoiser_calls


def with_lora(device, dtype):
    """FLUX with an adapter on linears that feed attention, an activation, and a gated residual."""
    peft = require("peft")
    model, inputs = denoiser("flux", device, dtype)
    targets = ["to_q", "to_out.0", "ff.net.0.proj", "ff.net.2"]
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets))
    generator = torch.Generator().manual_seed(0)
    for weight in adapter_weights(model):  # PEFT starts half of them at zero.
        weight.data.copy_((0.15 * torch.randn(weight.shape, generator=generator)).half())
    return model, inputs


def adapter_weights(model):
    return [parameter for name, parameter in model.named_parameters() if "lora_" in name]


@torch.no_grad()
def switch_the_adapter(model, inputs):
    """Return the prediction after each action, and the calls that it made to our kernels."""
    outputs, counts = {}, {}
    for action in ("disable_adapters", "enable_adapters", "fuse_lora"):
        getattr(model, action)()
        with only_our_kernels() as calls:
            outputs[action] = model(**inputs)[0]
        counts[action] = served(calls)
    return outputs, counts


def other_than_linears(counts):
    return {op: count for op, count in counts.items() if op != "linear"}


@pytest.mark.parametrize("way", WAYS)
def test_a_lora_is_disabled_enabled_and_fused(way, device):
    exact, _ = switch_the_adapter(*with_lora(device, torch.float32))
    plain, _ = switch_the_adapter(*with_lora(device, torch.float16))
    model, inputs = with_lora(device, torch.float16)

    with through_our_ops(way, model):
        ours, counts = switch_the_adapter(model, inputs)

    without_lora = denoiser_calls("flux", way)
    assert counts["disable_adapters"] == counts["fuse_lora"] == without_lora
    assert other_than_linears(counts["enable_adapters"]) == other_than_linears(without_lora)
    assert distance(exact["disable_adapters"], exact["enable_adapters"]) > 0.1
    for action in exact:
        assert_as_accurate(ours[action], plain[action], exact[action])


@without_cudnn()
def train(model, inputs):
    """Take one step. Return its gradients, and the loss before and after."""
    weights = adapter_weights(model)
    before = model(**inputs)[0].float().square().sum()
    before.backward()
    gradients = torch.cat([weight.grad.flatten() for weight in weights])
    torch.optim.SGD(weights, lr=1e-3).step()
    return gradients, before.item(), model(**inputs)[0].float().square().sum().item()


@pytest.mark.parametrize("way", WAYS)
def test_a_lora_takes_a_gradient_step(way, device):
    exact, _, exact_after = train(*with_lora(device, torch.float32))
    plain, _, _ = train(*with_lora(device, torch.float16))
    model, inputs = with_lora(device, torch.float16)

    with through_our_ops(way, model), tt.settings(tune="off"), tt.trace() as calls:
        ours, before, after = train(model, inputs)

    assert sum(call.op == "flash_attn" for call in calls) == denoiser_calls("flux", way, 2)["flash_attn"]
    assert (served(calls)["layer_norm_backward"] > 0) == (way == "compiled")
    assert_as_accurate(ours, plain, exact)
    assert after < 0.95 * before
    assert after == pytest.approx(exact_after, rel=2e-3)


def offload(pipe, kind, device):
    """Without a GPU the same hooks run, but only sequential offloading moves a weight: to and from "meta"."""
    accelerate = require("accelerate")
    if kind == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif kind == "group":
        pipe.transformer.enable_group_offload(torch.device(device), num_blocks_per_group=1)
        for model in (pipe.text_encoder, pipe.text_encoder_2, pipe.vae):
            model.to(device)
    elif device == "cpu":  # The pipeline's method would ask accelerate for "cpu:0", which it mishandles.
        accelerate.cpu_offload(pipe.transformer, torch.device(device))
    else:
        pipe.enable_sequential_cpu_offload(device=device)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("kind", "resting"), [("model", "cpu"), ("sequential", "meta"), ("group", "cpu")])
def test_an_offloaded_pipeline(kind, resting, way, device):
    exact = tiny_pipelines.generate("flux", tiny_pipelines.pipeline("flux", device, torch.float32))
    plain = tiny_pipelines.generate("flux", tiny_pipelines.pipeline("flux", device, torch.float16))
    pipe = tiny_pipelines.pipeline("flux", "cpu", torch.float16)
    offload(pipe, kind, device)

    # The hooks that move weights break the graph.
    with through_our_ops(way, pipe.transformer, fullgraph=False), only_our_kernels() as calls:
        ours = tiny_pipelines.generate("flux", pipe)

    others = tiny_pipelines.attentions_outside_the_denoiser(pipe) if way == "patched" else 0
    assert served(calls)["flash_attn"] == denoiser_calls("flux", way, tiny_pipelines.STEPS)["flash_attn"] + others
    assert_as_accurate(ours, plain, exact)
    assert pipe.transformer.transformer_blocks[0].attn.to_q.weight.device.type == resting


def quantise_weights(model, chosen):
    torchao = require("torchao.quantization")
    torchao.quantize_(model, torchao.Float8WeightOnlyConfig(), chosen)


def quantise_weights_and_activations(model, chosen):
    """Make the weights that `Float8DynamicActivationFloat8WeightConfig` makes. Unlike it, they work on a CPU too."""
    torchao, workflows = require("torchao.quantization"), require("torchao.quantization.quantize_.workflows")
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 matrix units")
    options = dict(granularity=torchao.PerTensor(), mm_config=torchao.Float8MMConfig(use_fast_accum=True))
    activations = workflows.QuantizeTensorToFloat8Kwargs(**options)
    for name, module in model.named_modules():
        if chosen(module, name):
            weight = torchao.Float8Tensor.from_hp(module.weight, act_quant_kwargs=activations, **options)
            module.weight = torch.nn.Parameter(weight, requires_grad=False)


@torch.no_grad()
def run_quantised(quantise, way, device):
    """Quantise FLUX's blocks. Return our prediction, PyTorch's, PyTorch's before quantising, and our calls."""
    model, inputs = denoiser("flux", device, torch.float16)
    unquantised = model(**inputs)[0]
    quantise(model, lambda module, name: isinstance(module, torch.nn.Linear) and "blocks" in name)
    plain = model(**inputs)[0]
    with through_our_ops(way, model), only_our_kernels() as calls:
        ours = model(**inputs)[0]

    assert distance(plain, unquantised) > 1e-2
    return ours, plain, unquantised, served(calls)


@pytest.mark.parametrize("way", WAYS)
def test_float8_weights(way, device):
    ours, plain, _, calls = run_quantised(quantise_weights, way, device)
    assert other_than_linears(calls) == other_than_linears(denoiser_calls("flux", way))
    # Three linears of the embedders are fused, and eight of the blocks.
    assert calls["linear"] == (11 if way == "compiled" else 0)
    assert distance(ours, plain) < 2e-3


@pytest.mark.parametrize("way", WAYS)
def test_float8_weights_and_activations(way, device):
    ours, plain, unquantised, calls = run_quantised(quantise_weights_and_activations, way, device)
    assert calls["flash_attn"] == denoiser_calls("flux", way)["flash_attn"]
    assert (calls["linear"], calls["scaled_linear"]) == ((3, 20) if way == "compiled" else (0, 0))
    # A change in an activation's last bit can change its float8 rounding, so the two differ by that much.
    assert distance(ours, unquantised) <= 2 * distance(plain, unquantised) < 0.3
