"""diffusers' own pipelines and VAEs with random weights, and without text encoders."""

from __future__ import annotations

from typing import Any

import diffusers
import torch

from benchmarks.pipeline.cases import Case
from torch_tunedops.cli.models import Denoiser

_PICTURES = dict(
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
)
_NARROW = dict(block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2)
_NARROW_WAN = dict(base_dim=4, num_res_blocks=1)
_NARROW_LTX = dict(block_out_channels=(8,) * 4, layers_per_block=(1,) * 5)
_VAES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "flux": (
        "AutoencoderKL",
        _PICTURES | dict(latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, use_post_quant_conv=False),
        _NARROW,
    ),
    "sdxl": ("AutoencoderKL", _PICTURES | dict(scaling_factor=0.13025), _NARROW),
    "wan": ("AutoencoderKLWan", {}, _NARROW_WAN),
    "qwen": ("AutoencoderKLQwenImage", {}, _NARROW_WAN),
    "ltx": ("AutoencoderKLLTXVideo", {}, _NARROW_LTX | {f"decoder_{name}": x for name, x in _NARROW_LTX.items()}),
    "hunyuan": ("AutoencoderKLHunyuanVideo", {}, _NARROW),
}
"""Each has its class, its real config, and what a smoke run changes."""


def vae(case: Case, device: str, smoke: bool) -> Any:
    name, config, narrow = _VAES[case.vae]
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(diffusers, name)(**config | (narrow if smoke else {}))
    return model.to(getattr(torch, case.vae_dtype)).eval().requires_grad_(False)


def latent_shape(case: Case, smoke: bool) -> tuple[int, ...]:
    return (*case.latent[:2], *(min(size, 2) for size in case.latent[2:])) if smoke else case.latent


def pipeline(case: Case, denoiser: Denoiser, vae: Any, smoke: bool) -> tuple[Any, dict[str, Any]]:
    """Return the pipeline, and the arguments of a call."""
    *frames, height, width = latent_shape(case, smoke)[2:]
    given, text = denoiser.conditioning, denoiser.conditioning["encoder_hidden_states"]
    arguments = dict(prompt_embeds=text[:1], height=8 * height, width=8 * width)
    parts = dict(vae=vae, scheduler=denoiser.scheduler, text_encoder=None, tokenizer=None)
    second = dict(text_encoder_2=None, tokenizer_2=None)
    if case.model == "wan":
        pipe = diffusers.WanPipeline(transformer=denoiser.model, **parts)
        arguments |= dict(num_frames=4 * frames[0] - 3, guidance_scale=1.0)  # A distilled model has no second pass.
    elif case.model == "flux":
        pipe = diffusers.FluxPipeline(transformer=denoiser.model, **parts, **second)
        arguments |= dict(pooled_prompt_embeds=given["pooled_projections"])
    else:
        pipe = diffusers.StableDiffusionXLPipeline(unet=denoiser.model, add_watermarker=False, **parts, **second)
        pooled = given["added_cond_kwargs"]["text_embeds"]
        arguments |= dict(pooled_prompt_embeds=pooled[:1], negative_pooled_prompt_embeds=pooled[1:])
        arguments |= dict(negative_prompt_embeds=text[1:])
    pipe.set_progress_bar_config(disable=True)
    return pipe, arguments
