"""Sample in ComfyUI on a CPU, from tiny models with and without Tuned Optimize. Prints what happened, as JSON.

python -m tests.integrations.optimize_in_comfyui path/to/ComfyUI SCENARIO
"""

import asyncio
import contextlib
import gc
import json
import logging
import sys
import tempfile
import weakref
from collections import Counter
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import torch

from tests.integrations.in_comfyui import flux_config

CPU, BF16, E4M3 = torch.device("cpu"), torch.bfloat16, torch.float8_e4m3fn

WAN = dict(image_model="wan2.1", model_type="t2v", dim=128, ffn_dim=128, num_heads=2, num_layers=3, text_dim=8)
UNET = dict(image_size=32, in_channels=4, out_channels=4, model_channels=64, channel_mult=[1], num_res_blocks=[1])
UNET |= dict(transformer_depth=[1], transformer_depth_output=[1, 1], transformer_depth_middle=2, context_dim=8)
UNET |= dict(use_spatial_transformer=True, use_linear_in_transformer=True, legacy=False, adm_in_channels=None)

graphs, log = [], BufferingHandler(1000)


def load(family="flux", weights="bf16"):
    """Build a model as ComfyUI's loaders do, from a checkpoint with random weights."""
    from comfy import model_management, model_patcher, supported_models, utils

    def configure():
        config = {
            "flux": lambda: flux_config(depth=2, depth_single_blocks=3),
            "wan": lambda: supported_models.WAN21_T2V(WAN),
            "unet": lambda: supported_models.SD15(UNET),
        }[family]()
        config.unet_config |= dict(num_heads=1) if family == "unet" else {}
        config.set_inference_dtype(BF16, None)
        return config

    torch.manual_seed(0)
    state = configure().get_model({}).diffusion_model.state_dict()
    for name, x in state.items():
        is_gain = "norm" in name and not name.endswith("bias")
        x.normal_(float(is_gain), 0.1 if x.dim() == 1 else 0.5 * x[0].numel() ** -0.5)

    config = configure()
    model_management.supports_fp8_compute = lambda device=None: weights.endswith("fast")  # As the GPU would answer.
    if weights.startswith("scaled"):
        for name in [name for name, x in state.items() if "blocks" in name and x.dim() == 2]:
            scale = state[name].float().abs().max() / 448
            state[name], state[name.removesuffix("weight") + "scale_weight"] = (state[name] / scale).to(E4M3), scale
            state[name.removesuffix("weight") + "scale_input"] = torch.tensor(0.03)
        state, _ = utils.convert_old_quants(state | {"scaled_fp8": torch.zeros(0, dtype=E4M3)})
        config.quant_config = utils.detect_layer_quantization(state, "")
    elif weights.startswith("fp8"):
        config.set_inference_dtype(E4M3, BF16)
        config.optimizations["fp8"] = weights.endswith("fast")
    model = config.get_model(state)
    model.load_model_weights(state)
    return model_patcher.ModelPatcher(model, CPU, CPU)


def optimize(model, precision="exact", compile=True):
    import nodes

    node = nodes.NODE_CLASS_MAPPINGS["TunedOptimize"]()
    return getattr(node, node.FUNCTION)(model=model, precision=precision, compile=compile)[0]


def with_lora(model, strength=1.0):
    from comfy import sd

    generator, lora = torch.Generator().manual_seed(1), {}
    for name, layer in model.model.named_modules():
        if "blocks" in name and hasattr(layer, "in_features"):
            lora[f"{name}.lora_up.weight"] = 0.1 * torch.randn(layer.out_features, 4, generator=generator)
            lora[f"{name}.lora_down.weight"] = 0.1 * torch.randn(4, layer.in_features, generator=generator)
    return sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def picture(model, size=8):
    import nodes

    generator, form = torch.Generator().manual_seed(2), model.model.latent_format
    text, pooled = (torch.randn(shape, generator=generator) for shape in [(1, 4, 8), (1, 8)])
    prompt = [[text, {"pooled_output": pooled}]]
    latent = {"samples": torch.zeros(1, form.latent_channels, *[1] * (form.latent_dimensions - 2), size, size)}
    return nodes.KSampler().sample(model, 0, 2, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


def compare(model, reference, size=8):
    """Sample from both, and say what the first did."""
    import torch_tunedops as tt

    expected = picture(reference, size)
    graphs.clear()
    log.flush()
    with tt.trace() as calls:
        actual = picture(model, size)
    return {
        "error": ((actual - expected).norm() / expected.norm()).item(),
        "graphs": len(graphs),
        "ops": Counter(call.op for call in calls if call.implementation != "native"),
        "attention": Counter(call.implementation for call in calls if call.op == "flash_attn"),
        "log": [record.getMessage() for record in log.buffer],
    }


def sizes(family):
    plain = load(family)
    tuned = optimize(plain)
    found = {name: compare(tuned, plain, size) for name, size in dict(first=8, again=8, second=12, third=10).items()}
    found["other branch"] = compare(plain, plain)
    model = weakref.ref(plain.model.diffusion_model)
    del plain, tuned
    gc.collect()
    return found | {"freed": model() is None}


def weights(kind):
    plain = load(weights=kind)
    tuned, lora = optimize(plain), with_lora(plain)
    found = {"alone": compare(tuned, plain), "lora's effect": compare(lora, plain)}
    found["lora before"] = compare(optimize(lora), lora)
    found["lora after"] = compare(with_lora(tuned, 0.5), with_lora(plain, 0.5))
    with offloading(plain.model_size() // 2):
        found["offloaded"] = compare(with_lora(tuned), lora)
    found["loaded again"] = compare(tuned, plain)
    return found


@contextlib.contextmanager
def offloading(budget):
    """ComfyUI loads a model whole on a CPU. Give it the budget that it would have on a small GPU."""
    from comfy.model_management import LoadedModel, unload_all_models

    unload_all_models()
    with mock.patch.object(
        LoadedModel, "model_use_more_vram", lambda self, *_, **__: self.model.partially_load(CPU, budget)
    ):
        yield
    unload_all_models()


def widgets():
    plain = load()
    return {
        "int8": compare(optimize(plain, "int8"), plain),
        "fp8": compare(optimize(plain, "fp8"), plain),
        "uncompiled": compare(optimize(optimize(plain), "int8", compile=False), plain),
    }


def neighbours():
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    plain = load("unet")
    patched, compiled = [plain.clone(), optimize(plain)], optimize(plain)
    for model in patched:
        model.set_model_attn1_replace(lambda q, k, v, options: 4 * v, "middle", 0, 1)
    set_torch_compile_wrapper(compiled, backend="eager")

    def add_patch(executor, *args, **kwargs):
        args[5]["patches_replace"] = patched[0].model_options["transformer_options"]["patches_replace"]
        return executor(*args, **kwargs)

    late = optimize(plain)
    late.add_wrapper("diffusion_model", add_patch)
    return {
        "patch's effect": compare(patched[0], plain),
        "patched": compare(patched[1], patched[0]),
        "patched late": compare(late, patched[0]),
        "compiled": compare(compiled, plain),
    }


@torch.inference_mode()
def main(scenario, *arguments):
    import nodes

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tunedops.py")).write_text("from torch_tunedops.integrations.comfyui import *")
        assert asyncio.run(nodes.load_custom_node(str(file)))
    from torch_tunedops.compiler import backend

    def rewrite(module, real=backend.rewrite, **options):
        graphs.append(None)
        return real(module, **options)

    backend.rewrite = rewrite
    logging.getLogger("torch_tunedops").addHandler(log)
    logging.getLogger("torch_tunedops").setLevel("INFO")
    scenarios = {x.__name__: x for x in (sizes, weights, widgets, neighbours)}
    print(json.dumps(scenarios[scenario](*arguments)))


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    arguments, sys.argv[1:] = sys.argv[2:], ["--cpu", "--use-pytorch-cross-attention"]
    import comfy.options

    comfy.options.enable_args_parsing()
    main(*arguments)
