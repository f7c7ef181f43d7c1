"""Diffusers models with random weights, built from their configs so that nothing is downloaded.

Each comes in two sizes: the real width at a reduced depth, and a tiny one that Triton's interpreter can run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch


@dataclass
class Denoiser:
    """A model with all that a denoising loop needs."""

    title: str
    model: torch.nn.Module
    dtype: torch.dtype
    scheduler: Any
    noise: torch.Tensor
    conditioning: dict[str, Any]
    timestep_scale: float = 1.0

    def predict(self, latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        timesteps = (timestep.to(latents.device) * self.timestep_scale).expand(len(latents))
        return self.model(latents.to(self.dtype), timestep=timesteps, **self.conditioning).sample.float()

    @torch.no_grad()
    def denoise(self, steps: int) -> torch.Tensor:
        """Run the scheduler's loop, always from the same noise, and return the last latents."""
        scheduler = self.scheduler
        scheduler.set_timesteps(steps, device=self.noise.device)
        # Flow-matching schedulers scale neither the noise nor the model's input.
        latents = self.noise * getattr(scheduler, "init_noise_sigma", 1.0)
        scale_input = getattr(scheduler, "scale_model_input", lambda latents, timestep: latents)
        for timestep in scheduler.timesteps:
            prediction = self.predict(scale_input(latents, timestep), timestep)
            latents = scheduler.step(prediction, timestep, latents).prev_sample
        return latents


def build(
    name: str,
    device: str,
    *,
    tiny: bool = False,
    dtype: torch.dtype | None = None,
    blocks: int | None = None,
    pixels: int | None = None,
) -> Denoiser:
    """Build a model in `dtype`, by default the one it is served in. Every dtype rounds the same seeded values.

    `blocks` replaces the number of transformer blocks of each kind, and `pixels` a real picture's height.
    """
    builder, usual_dtype = _BUILDERS[name]
    torch.manual_seed(0)
    return builder(device, dtype or usual_dtype, tiny, blocks, pixels)


def _model(cls: Any, device: str, dtype: torch.dtype, **config: Any) -> torch.nn.Module:
    with torch.device(device):
        model = cls(**config)
    # As `from_pretrained` does, leave buffers and the modules that the class lists in fp32.
    keep = set(cls._keep_in_fp32_modules or ())
    for name, parameter in model.named_parameters():
        if keep.isdisjoint(name.split(".")):
            parameter.data = parameter.data.to(dtype)
    return model.to(device).eval().requires_grad_(False)


def _random(device: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device).to(dtype)


def _square(pixels: int) -> str:
    return f"{pixels} x {pixels}"


def _wan(device: str, dtype: torch.dtype, tiny: bool, blocks: int | None, pixels: int | None) -> Denoiser:
    if tiny:
        title, latent_shape, text = "a tiny Wan", (3, 10, 10), (12, 32)
        size = dict(num_attention_heads=2, attention_head_dim=32, ffn_dim=64, num_layers=blocks or 2)
    else:
        title = f"Wan 1.3B, {blocks or 6} of 30 blocks, 81 frames of 832 x {(pixels := pixels or 480)}"
        latent_shape, text = (21, pixels // 8, 104), (512, 4096)
        size = dict(num_attention_heads=12, attention_head_dim=128, ffn_dim=8960, num_layers=blocks or 6)
    return Denoiser(
        title,
        _model(diffusers.WanTransformer3DModel, device, dtype, text_dim=text[1], **size),
        dtype,
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        noise=torch.randn(1, 16, *latent_shape, device=device),
        conditioning=dict(encoder_hidden_states=_random(device, dtype, 1, *text)),
    )


def _flux(device: str, dtype: torch.dtype, tiny: bool, blocks: int | None, pixels: int | None) -> Denoiser:
    size: dict[str, Any]
    if tiny:
        title, side, text = "a tiny FLUX", 8, (13, 32)
        size = dict(num_attention_heads=2, attention_head_dim=32, axes_dims_rope=(8, 12, 12))
        size |= dict(num_layers=blocks or 1, num_single_layers=blocks or 2)
    else:
        size = dict(num_layers=blocks or 2, num_single_layers=blocks or 4)
        side, text = (pixels or 1024) // 16, (512, 4096)
        title = f"FLUX.1, {sum(size.values())} of 57 blocks, {_square(16 * side)}"
    positions = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    return Denoiser(
        title,
        _model(diffusers.FluxTransformer2DModel, device, dtype, joint_attention_dim=text[1], **size),
        dtype,
        diffusers.FlowMatchEulerDiscreteScheduler(),
        noise=torch.randn(1, side * side, 64, device=device),
        conditioning=dict(
            encoder_hidden_states=_random(device, dtype, 1, *text),
            pooled_projections=_random(device, dtype, 1, 768),
            img_ids=positions.to(device, dtype),
            txt_ids=torch.zeros(text[0], 3, device=device, dtype=dtype),
        ),
        timestep_scale=1e-3,
    )


def _qwen(device: str, dtype: torch.dtype, tiny: bool, blocks: int | None, pixels: int | None) -> Denoiser:
    size: dict[str, Any]
    if tiny:
        title, side, text = "a tiny Qwen-Image", 7, (5, 32)
        size = dict(num_attention_heads=2, attention_head_dim=64, axes_dims_rope=(16, 24, 24), num_layers=blocks or 2)
    else:
        side, text = (pixels or 1328) // 16, (57, 3584)
        title, size = f"Qwen-Image, {blocks or 6} of 60 blocks, {_square(16 * side)}", dict(num_layers=blocks or 6)
    return Denoiser(
        title,
        _model(diffusers.QwenImageTransformer2DModel, device, dtype, joint_attention_dim=text[1], **size),
        dtype,
        diffusers.FlowMatchEulerDiscreteScheduler(),
        noise=torch.randn(1, side * side, 64, device=device),
        conditioning=dict(encoder_hidden_states=_random(device, dtype, 1, *text), img_shapes=[[(1, side, side)]]),
        timestep_scale=1e-3,
    )


def _sd35(device: str, dtype: torch.dtype, tiny: bool, blocks: int | None, pixels: int | None) -> Denoiser:
    layers = blocks or (2 if tiny else 6)
    if tiny:
        title, side, text, heads = "a tiny SD3.5", 12, (9, 32), 1
    else:
        side, text, heads = (pixels or 1024) // 8, (333, 4096), 38
        title = f"SD3.5 large, {layers} of 38 blocks, {_square(8 * side)}"
    size = dict(num_layers=layers, num_attention_heads=heads, caption_projection_dim=64 * heads)
    size |= dict(joint_attention_dim=text[1], pos_embed_max_size=side * 3 // 2)
    batch = 2  # The pipeline runs the prompt and the negative prompt together.
    return Denoiser(
        title,
        _model(diffusers.SD3Transformer2DModel, device, dtype, qk_norm="rms_norm", **size),
        dtype,
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        noise=torch.randn(batch, 16, side, side, device=device),
        conditioning=dict(
            encoder_hidden_states=_random(device, dtype, batch, *text),
            pooled_projections=_random(device, dtype, batch, 2048),
        ),
    )


def _sdxl(device: str, dtype: torch.dtype, tiny: bool, blocks: int | None, pixels: int | None) -> Denoiser:
    # This class calls the number of heads `attention_head_dim`.
    size: dict[str, Any]
    if tiny:
        title, side, text = "a tiny SDXL", 20, (11, 32)
        size = dict(block_out_channels=(32, 32, 64), attention_head_dim=(1, 1, 2), layers_per_block=1)
        size |= dict(transformer_layers_per_block=blocks or 1)
    else:
        depths = (1, min(blocks, 2), blocks) if blocks else (1, 1, 2)  # The real ones are 1, 2 and 10.
        side, text = (pixels or 1024) // 8, (77, 2048)
        title = f"SDXL, {5 * depths[1] + 6 * depths[2]} of 70 transformer blocks, {_square(8 * side)}"
        size = dict(block_out_channels=(320, 640, 1280), attention_head_dim=(5, 10, 20))
        size |= dict(transformer_layers_per_block=depths)
    model = _model(
        diffusers.UNet2DConditionModel,
        device,
        dtype,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=text[1],
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
        **size,
    )
    batch = 2  # The pipeline runs the prompt and the negative prompt together.
    pooled = dict(text_embeds=_random(device, dtype, batch, 1280), time_ids=_random(device, dtype, batch, 6))
    return Denoiser(
        title,
        model,
        dtype,
        diffusers.EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"),
        noise=torch.randn(batch, 4, side, side, device=device),
        conditioning=dict(encoder_hidden_states=_random(device, dtype, batch, *text), added_cond_kwargs=pooled),
    )


def _sd15(device: str, dtype: torch.dtype, tiny: bool, blocks: int | None, pixels: int | None) -> Denoiser:
    side, text = (8, (11, 32)) if tiny else ((pixels or 512) // 8, (77, 768))
    size = dict(block_out_channels=(32,) * 4, attention_head_dim=1, layers_per_block=1) if tiny else {}
    return Denoiser(
        "a tiny SD 1.5" if tiny else f"SD 1.5, {_square(8 * side)}",
        _model(diffusers.UNet2DConditionModel, device, dtype, cross_attention_dim=text[1], **size),
        dtype,
        diffusers.EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"),
        noise=torch.randn(2, 4, side, side, device=device),
        conditioning=dict(encoder_hidden_states=_random(device, dtype, 2, *text)),
    )


_BUILDERS: dict[str, tuple[Callable[..., Denoiser], torch.dtype]] = {
    "wan": (_wan, torch.bfloat16),
    "flux": (_flux, torch.bfloat16),
    "qwen": (_qwen, torch.bfloat16),
    "sd35": (_sd35, torch.bfloat16),
    "sdxl": (_sdxl, torch.float16),
    "sd15": (_sd15, torch.float16),
}
