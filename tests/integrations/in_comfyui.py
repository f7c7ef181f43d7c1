"""Load the node into ComfyUI on a CPU, and sample from a tiny FLUX with it. Prints what happened, as JSON.

python -m tests.integrations.in_comfyui path/to/ComfyUI
"""

import asyncio
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

FLUX = dict(image_model="flux", in_channels=16, out_channels=16, patch_size=2, vec_in_dim=8, context_in_dim=8)
FLUX |= dict(hidden_size=128, num_heads=2, mlp_ratio=1.0, depth=1, depth_single_blocks=1, axes_dim=[16, 24, 24])
FLUX |= dict(theta=10000, qkv_bias=True, guidance_embed=False)


def flux_config(**changes):
    from comfy import supported_models
    from comfy.ldm.flux.model import FluxParams

    newer = {"txt_ids_dims": []} if "txt_ids_dims" in FluxParams.__annotations__ else {}
    return supported_models.FluxSchnell(FLUX | newer | changes)


def tiny_flux():
    from comfy import model_patcher

    config = flux_config()
    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model({})
    torch.manual_seed(0)
    for name, x in model.named_parameters():
        x.data.normal_(1.0 if "norm" in name else 0.0, x.shape[-1] ** -0.5)
    return model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@torch.inference_mode()
def main():
    import nodes
    from comfy.ldm.modules import attention
    from comfyui_version import __version__

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tunedops.py")).write_text("from torch_tunedops.integrations.comfyui import *")
        assert asyncio.run(nodes.load_custom_node(str(file)))
    import torch_tunedops as tt

    model, node = tiny_flux(), nodes.NODE_CLASS_MAPPINGS["TunedAttention"]()
    prompt = [[torch.randn(1, 4, 8), {"pooled_output": torch.randn(1, 8)}]]
    registered = model.clone()  # As a node that offers ComfyUI's functions by name does it.
    tuned = attention.get_attention_function("tuned")
    registered.model_options["transformer_options"]["optimized_attention_override"] = lambda _, *a, **k: tuned(*a, **k)
    models = {"plain": model, "registered": registered} | {x: node.patch(model, x)[0] for x in ("exact", "int8")}

    pictures, found = {}, {"version": __version__}
    for name, patched in models.items():
        with tt.trace() as calls:
            latent = {"samples": torch.zeros(1, 16, 8, 8)}
            (out,) = nodes.KSampler().sample(patched, 0, 2, 1.0, "euler", "simple", prompt, prompt, latent)
        pictures[name] = out["samples"]
        error = (pictures[name] - pictures["plain"]).norm() / pictures["plain"].norm()
        found[name] = {"error": error.item(), "kernels": Counter(call.implementation for call in calls)}
    print(json.dumps(found))


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    sys.argv[1:] = ["--cpu"]
    import comfy.options

    comfy.options.enable_args_parsing()
    main()
