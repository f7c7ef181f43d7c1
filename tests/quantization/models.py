"""Tiny models of many families, each with the linears that `tt.quantize` should convert and no others."""

import diffusers
import torch
import transformers

from tests.integrations import tiny_models

WIDTH = tiny_models.WIDTH
_HEADS = dict(num_attention_heads=2, attention_head_dim=32)
_TEXT = dict(vocab_size=WIDTH, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1, num_attention_heads=2)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT))


def t5():
    sizes = dict(vocab_size=WIDTH, d_model=WIDTH, d_kv=32, d_ff=WIDTH, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(transformers.T5Config(feed_forward_proj="gated-gelu", **sizes))


def unconditional_unet(width=WIDTH):
    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(width,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        attention_head_dim=32,
        norm_num_groups=2,
    )


BUILDERS = {
    **{name: (lambda name=name: tiny_models.denoiser(name, "cpu", torch.float32)[0]) for name in tiny_models.NAMES},
    "flux2": lambda: diffusers.Flux2Transformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=WIDTH, axes_dims_rope=(8, 8, 8, 8), **_HEADS
    ),
    "ltx": lambda: diffusers.LTXVideoTransformer3DModel(
        num_layers=1, cross_attention_dim=WIDTH, caption_channels=WIDTH, **_HEADS
    ),
    "hunyuan_video": lambda: diffusers.HunyuanVideoTransformer3DModel(
        num_layers=1, num_single_layers=1, num_refiner_layers=1, text_embed_dim=WIDTH, **_HEADS
    ),
    "z_image": lambda: diffusers.ZImageTransformer2DModel(
        dim=WIDTH, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=WIDTH, axes_dims=[8, 12, 12]
    ),
    "ddpm": unconditional_unet,
    "t5": t5,
    "llama": llama,
    "dinov2": lambda: transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**_TEXT)),
}
