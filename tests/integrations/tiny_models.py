"""The smallest diffusers denoisers that still have one block of each kind, built from configs with random weights.

Every dtype and device gets the same values: they are drawn on the CPU and rounded to float16 first.
"""

from collections import Counter

import diffusers
import torch

HEADS, HEAD_DIM = 2, 32
WIDTH = HEADS * HEAD_DIM
TEXT_LENGTH, TEXT_WIDTH = 7, 32
CHANNELS = 4
_ATTENTION = dict(num_attention_heads=HEADS, attention_head_dim=HEAD_DIM)


def randomised(model, device, dtype, seed=0):
    """Redraw every parameter, so that no gate, shift or bias is zero and no norm's weight is one."""
    generator = torch.Generator().manual_seed(seed)
    # As `from_pretrained` does, leave buffers and the modules that the class lists in fp32.
    keep = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("bias", "scale_shift_table")):
            value = 0.2 * noise
        elif parameter.ndim == 1 or name.endswith("gamma"):
            value = 1 + 0.2 * noise
        else:
            value = noise * parameter[0].numel() ** -0.5
        parameter.data = value.half().to(dtype if keep.isdisjoint(name.split(".")) else torch.float32)
    return model.to(device).eval().requires_grad_(False)


def _sdxl():
    # This class calls the number of heads `attention_head_dim`.
    return diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(32, WIDTH),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        attention_head_dim=(1, HEADS),
        norm_num_groups=2,
        cross_attention_dim=TEXT_WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + TEXT_WIDTH,
    )


def _sd3():
    # The last block drops the text stream, so it is a kind of its own.
    return diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        num_layers=2,
        joint_attention_dim=TEXT_WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        pos_embed_max_size=8,
        qk_norm="rms_norm",
        **_ATTENTION,
    )


def _flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=4 * CHANNELS,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(8, 12, 12),
        **_ATTENTION,
    )


def _wan():
    return diffusers.WanTransformer3DModel(
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=32,
        ffn_dim=WIDTH,
        num_layers=1,
        rope_max_seq_len=16,
        **_ATTENTION,
    )


def _pixart():
    return diffusers.PixArtTransformer2DModel(
        sample_size=8, num_layers=1, cross_attention_dim=WIDTH, caption_channels=TEXT_WIDTH, **_ATTENTION
    )


def _qwen():
    return diffusers.QwenImageTransformer2DModel(
        in_channels=4 * CHANNELS,
        out_channels=CHANNELS,
        num_layers=1,
        joint_attention_dim=TEXT_WIDTH,
        axes_dims_rope=(8, 12, 12),
        **_ATTENTION,
    )


def _cogvideox():
    return diffusers.CogVideoXTransformer3DModel(
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        time_embed_dim=32,
        text_embed_dim=TEXT_WIDTH,
        num_layers=1,
        sample_width=4,
        sample_height=4,
        sample_frames=5,
        max_text_seq_length=TEXT_LENGTH,
        use_rotary_positional_embeddings=True,
        **_ATTENTION,
    )


_BUILDERS = {
    "sdxl": _sdxl,
    "sd3": _sd3,
    "flux": _flux,
    "wan": _wan,
    "pixart": _pixart,
    "qwen": _qwen,
    "cogvideox": _cogvideox,
}
NAMES = tuple(_BUILDERS)


def _inputs(name, device, dtype):
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator).half().to(device, dtype)

    inputs = dict(encoder_hidden_states=random(1, TEXT_LENGTH, TEXT_WIDTH), timestep=torch.tensor([500.0]).to(device))
    text_mask = (torch.arange(TEXT_LENGTH, device=device) < TEXT_LENGTH - 2)[None]
    if name == "sdxl":
        added = dict(text_embeds=random(1, TEXT_WIDTH), time_ids=random(1, 6))
        return inputs | dict(sample=random(1, CHANNELS, 6, 6), added_cond_kwargs=added)
    if name == "sd3":
        return inputs | dict(hidden_states=random(1, CHANNELS, 6, 6), pooled_projections=random(1, TEXT_WIDTH))
    if name == "flux":
        return inputs | dict(
            hidden_states=random(1, 9, 4 * CHANNELS),
            pooled_projections=random(1, TEXT_WIDTH),
            timestep=inputs["timestep"] / 1000,
            img_ids=torch.cartesian_prod(torch.arange(1), torch.arange(3), torch.arange(3)).to(device, dtype),
            txt_ids=torch.zeros(TEXT_LENGTH, 3, device=device, dtype=dtype),
        )
    if name == "wan":
        return inputs | dict(hidden_states=random(1, CHANNELS, 2, 4, 6))
    if name == "pixart":
        return inputs | dict(hidden_states=random(1, CHANNELS, 6, 6), encoder_attention_mask=text_mask)
    if name == "qwen":
        return inputs | dict(
            hidden_states=random(1, 9, 4 * CHANNELS),
            encoder_hidden_states_mask=text_mask,
            timestep=inputs["timestep"] / 1000,
            img_shapes=[[(1, 3, 3)]],
        )
    angles = torch.randn(8, HEAD_DIM // 2, generator=generator).repeat_interleave(2, dim=1).to(device)
    return inputs | dict(hidden_states=random(1, 2, CHANNELS, 4, 4), image_rotary_emb=(angles.cos(), angles.sin()))


def denoiser(name, device, dtype):
    """Return one of `NAMES` and the arguments of a forward pass: `model(**kwargs)[0]` is its prediction."""
    return randomised(_BUILDERS[name](), device, dtype), _inputs(name, device, dtype) | dict(return_dict=False)


_CALLS = {
    "sdxl": dict(flash_attn=4, linear=11, layer_norm=6, group_norm=19),
    "sd3": dict(flash_attn=2, linear=12, layer_norm=8, rms_norm=8),
    "flux": dict(flash_attn=2, linear=11, layer_norm=6, rms_norm=4, rope=4),
    "wan": dict(flash_attn=2, linear=6, layer_norm=4, rms_norm=4, rope=2),
    "pixart": dict(flash_attn=2, linear=6, layer_norm=3),
    "qwen": dict(flash_attn=1, linear=4, layer_norm=4, rms_norm=1, rope=4),
    "cogvideox": dict(flash_attn=1, linear=2, layer_norm=8, rope=2),
}


def denoiser_calls(name, way, passes=1):
    """The calls that reach our ops when the model is "patched", or "compiled" with every rewrite forced."""
    return Counter({op: passes * n for op, n in _CALLS[name].items() if way == "compiled" or op == "flash_attn"})
