"""Tiny video VAEs with every kind of layer that the real ones have."""

import diffusers
import torch

from tests.integrations.tiny_models import randomised

_WAN = dict(base_dim=8, z_dim=4, dim_mult=[1, 2, 2], num_res_blocks=1, temperal_downsample=[True, True])
_BUILDERS = {
    "wan": lambda: diffusers.AutoencoderKLWan(**_WAN, scale_factor_spatial=4),
    "wan22": lambda: diffusers.AutoencoderKLWan(
        **_WAN, is_residual=True, in_channels=12, out_channels=12, patch_size=2, scale_factor_spatial=8
    ),
    "qwen": lambda: diffusers.AutoencoderKLQwenImage(
        **_WAN | dict(dim_mult=[1, 2, 4, 4], base_dim=4, temperal_downsample=[False, True, True])
    ),
    "narrow": lambda: diffusers.AutoencoderKLWan(**_WAN | dict(dim_mult=[1, 1], temperal_downsample=[True])),
    "ltx": lambda: diffusers.AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=(8,),
        decoder_block_out_channels=(8,),
        down_block_types=("LTXVideoDownBlock3D",),
        layers_per_block=(1, 1),
        decoder_layers_per_block=(1, 1),
        spatio_temporal_scaling=(True,),
        decoder_spatio_temporal_scaling=(True,),
        decoder_inject_noise=(False, True),
        upsample_residual=(False,),
        upsample_factor=(1,),
        downsample_type=("conv",),
        patch_size=2,
    ),
    "hunyuan": lambda: diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4,
        block_out_channels=(8,),
        down_block_types=("HunyuanVideoDownBlock3D",),
        up_block_types=("HunyuanVideoUpBlock3D",),
        layers_per_block=1,
        norm_num_groups=2,
        spatial_compression_ratio=1,
    ),
}


def vae(name, device, dtype=torch.float32):
    return randomised(_BUILDERS[name](), device, dtype)


def noise(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
