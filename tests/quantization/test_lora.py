"""PEFT's adapters on an 8-bit base, and diffusers' other ways of changing weights."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tunedops as tt
from tests.integrations import tiny_models, tiny_pipelines
from tests.integrations.checks import distance, require
from tests.quantization.layers import mlp, quantized_mlp, rows, run, snapshot

peft = require("peft")
PRODUCTS = 17
"""In the tiny FLUX."""


def adapted(model, **options):
    """The rank is large enough for the adapters to be converted, if they were not known as such."""
    torch.manual_seed(2)
    config = peft.LoraConfig(r=128, lora_alpha=128, target_modules=["0", "2"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def lora_file(model, seed):
    torch.manual_seed(seed)
    layers = [name for name, _ in model.named_modules() if name.endswith(("to_q", "to_v", "to_out.0"))]
    shapes = dict(A=(4, tiny_models.WIDTH), B=(tiny_models.WIDTH, 4))
    return {f"transformer.{x}.lora_{y}.weight": 0.3 * torch.randn(shapes[y]) for x in layers for y in shapes}


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_lora_comes_before_or_after(precision, use_dora):
    exact, before = (adapted(mlp(), use_dora=use_dora) for _ in range(2))
    assert tt.quantize(before, precision) == ["base_model.model.0.base_layer", "base_model.model.2.base_layer"]
    after = adapted(quantized_mlp(precision), use_dora=use_dora)
    assert distance(mlp()(rows()), exact(rows())) > 0.3
    for model in (before, after):
        assert {x.dtype for x in model.parameters() if x.requires_grad} == {torch.bfloat16}
        assert distance(run(model, rows()), exact(rows())) < 0.08
        assert torch.equal(run(model.unload(), rows()), run(quantized_mlp(precision), rows()))


def test_a_lora_does_not_change_which_linears_are_converted(any_width):
    model, _ = tiny_models.denoiser("flux", "cpu", torch.float32)
    expected = tt.quantize(copy.deepcopy(model).transformer_blocks[0], skip=["attn.to_k"])
    model.add_adapter(peft.LoraConfig(target_modules="all-linear"))
    names = tt.quantize(model.transformer_blocks[0], skip=["attn.to_k"])
    assert names == [f"{name}.base_layer" for name in expected]


def test_a_pipeline_swaps_loras_without_quantising_again(precision, device, any_width):
    pipe, exact = (tiny_pipelines.pipeline("flux", device, torch.bfloat16) for _ in range(2))
    _, inputs = tiny_models.denoiser("flux", device, torch.bfloat16)
    first, second = (lora_file(pipe.transformer, seed) for seed in (1, 2))
    tt.quantize(pipe.transformer, precision)
    base, previous = snapshot(pipe.transformer), run(pipe.transformer, **inputs, products=PRODUCTS)[0]
    for change in (
        lambda x: x.load_lora_weights(dict(first), adapter_name="a"),
        lambda x: x.load_lora_weights(dict(second), adapter_name="a", hotswap=True),
        lambda x: x.load_lora_weights(dict(first), adapter_name="b"),
        lambda x: x.set_adapters(["a", "b"], [1.0, 0.2]),
        lambda x: x.unload_lora_weights(),
    ):
        change(pipe)
        change(exact)
        result, expected = run(pipe.transformer, **inputs, products=PRODUCTS)[0], exact.transformer(**inputs)[0]
        assert distance(result, expected) < min(0.2, distance(previous, expected) / 2)
        assert all(x.dtype == torch.bfloat16 for name, x in pipe.transformer.named_parameters() if "lora" in name)
        previous = result
    assert snapshot(pipe.transformer) == base


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_raises(precision, safe_merge, use_dora):
    model = adapted(quantized_mlp(precision), use_dora=use_dora)
    expected = run(model, rows())
    # A safe merge of a DoRA first asks whether e4m3 numbers are finite, which PyTorch may not implement.
    with pytest.raises(RuntimeError, match=r"merge a LoRA or fuse projections before tt.quantize|isfinite"):
        model.merge_adapter(safe_merge=safe_merge)
    assert torch.equal(run(model, rows()), expected)


def test_a_lora_that_was_merged_before_stays_merged(precision):
    model = adapted(mlp())
    model.merge_adapter()
    exact = model(rows())
    tt.quantize(model, precision)
    assert distance(run(model, rows()), exact) < 0.08
    with pytest.raises(RuntimeError, match="this weight is 8-bit"):
        model.unmerge_adapter()


@pytest.mark.parametrize("name", ["flux", "sdxl", "wan"])
def test_projections_are_fused_before_but_not_after(name, precision, any_width):
    (fused, inputs), (model, _) = (tiny_models.denoiser(name, "cpu", torch.float32) for _ in range(2))
    count = len(tt.quantize(model, precision))
    with pytest.raises(RuntimeError, match=r"fuse projections before tt.quantize"):
        model.fuse_qkv_projections()
    expected = run(model, **inputs, products=count)[0]
    fused.fuse_qkv_projections()
    assert any(x.endswith("to_qkv") for x in tt.quantize(fused, precision))
    assert distance(fused(**inputs)[0], expected) < 0.01


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_lora_trains_on_the_frozen_base(precision, checkpointing, device, any_width):
    (model, inputs), (exact, _) = (tiny_models.denoiser("flux", device, torch.float32) for _ in range(2))
    tt.quantize(model, precision)
    base = model.transformer_blocks[0].attn.to_q
    before = snapshot(base)
    for x in (model, exact):
        torch.manual_seed(0)
        x.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"]))
    if checkpointing:
        model.enable_gradient_checkpointing()

    @sdpa_kernel(SDPBackend.MATH)  # cuDNN would use one kind of block's gradient strides for the other kind.
    def step(x):
        x.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = x(**inputs)[0].float().square().mean()
        loss.backward()
        return loss.item(), torch.cat([y.grad.flatten() for y in x.parameters() if y.requires_grad])

    with tt.trace() as calls:
        first, gradient = step(model)
    assert (sum(call.op == "scaled_linear" for call in calls) > PRODUCTS) == checkpointing
    assert distance(gradient, step(exact)[1]) < 0.2
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(4):
        optimiser.step()
        loss, _ = step(model)
    assert loss < 0.9 * first
    assert snapshot(base) == before


def test_a_lora_trains_compiled(precision):
    model, gradients = adapted(quantized_mlp(precision)), []
    torch.compiler.reset()
    for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        trained = [x for x in model.parameters() if x.requires_grad]
        gradients.append(torch.cat([x.flatten() for x in torch.autograd.grad(call(rows()).sum(), trained)]))
    assert distance(*gradients) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("first", ["quantize", "offload"])
@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_an_offloaded_pipeline_takes_a_lora(offload, first, any_width):
    """diffusers removes the hooks to load it, and then puts them back."""
    pipe, resident = (tiny_pipelines.pipeline("flux", "cpu", torch.bfloat16) for _ in range(2))
    lora = lora_file(pipe.transformer, 1)
    tt.quantize(resident.transformer)
    resident.to("cuda").load_lora_weights(dict(lora))
    if first == "quantize":
        tt.quantize(pipe.transformer)
    getattr(pipe, offload)()
    tt.quantize(pipe.transformer)
    pipe.load_lora_weights(dict(lora))
    results = [
        run(tiny_pipelines.generate, "flux", x, products=PRODUCTS * tiny_pipelines.STEPS) for x in (pipe, resident)
    ]
    assert distance(*results) < 0.02
