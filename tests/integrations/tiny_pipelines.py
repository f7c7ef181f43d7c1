"""Complete diffusers pipelines around the tiny denoisers: tokenizer, text encoders, scheduler and VAE."""

import diffusers
import tokenizers
import torch
import transformers

from tests.integrations.tiny_models import CHANNELS, TEXT_LENGTH, TEXT_WIDTH, denoiser, randomised

NAMES = ("sdxl", "sd3", "flux", "wan")
PROMPT = "a lighthouse at dusk"
STEPS = 2
_WORDS = ("<pad>", *PROMPT.split(), "<unk>", "<end>")


def _tokenizer():
    vocabulary = {word: index for index, word in enumerate(_WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", vocabulary["<end>"])]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", model_max_length=TEXT_LENGTH
    )


def _clip(cls, width, projection=None):
    config = transformers.CLIPTextConfig(
        vocab_size=len(_WORDS),
        hidden_size=width,
        projection_dim=projection or width,
        intermediate_size=32,
        num_hidden_layers=2,  # SDXL and SD3 read the one before the last.
        num_attention_heads=1,
        max_position_embeddings=TEXT_LENGTH,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=len(_WORDS) - 1,
    )
    return cls(config)


def _t5(cls):
    return cls(
        cls.config_class(vocab_size=len(_WORDS), d_model=TEXT_WIDTH, d_kv=16, d_ff=32, num_layers=1, num_heads=1)
    )


def _vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(32,),
        latent_channels=CHANNELS,
        norm_num_groups=2,
        scaling_factor=1.0,
        shift_factor=0.0,
        force_upcast=False,
    )


def _parts(name):
    """The pipeline's class, its scheduler, and its models other than the denoiser."""
    clip, projected = transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection
    flow, half = diffusers.FlowMatchEulerDiscreteScheduler(), TEXT_WIDTH // 2
    if name == "sdxl":
        models = dict(text_encoder=_clip(clip, half), text_encoder_2=_clip(projected, half, TEXT_WIDTH), vae=_vae())
        return diffusers.StableDiffusionXLPipeline, diffusers.EulerDiscreteScheduler(steps_offset=1), models
    if name == "sd3":
        models = dict(text_encoder=_clip(projected, half), text_encoder_2=_clip(projected, half), vae=_vae())
        return diffusers.StableDiffusion3Pipeline, flow, models | dict(text_encoder_3=_t5(transformers.T5EncoderModel))
    if name == "flux":
        models = dict(text_encoder=_clip(clip, TEXT_WIDTH), text_encoder_2=_t5(transformers.T5EncoderModel), vae=_vae())
        return diffusers.FluxPipeline, flow, models
    vae = diffusers.AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 1],
        num_res_blocks=1,
        temperal_downsample=[True],
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
        scale_factor_temporal=2,
        scale_factor_spatial=2,
    )
    return diffusers.WanPipeline, flow, dict(text_encoder=_t5(transformers.UMT5EncoderModel), vae=vae)


def pipeline(name, device, dtype):
    """Build one of `NAMES`."""
    cls, scheduler, models = _parts(name)
    parts = {key: randomised(model, device, dtype, seed) for seed, (key, model) in enumerate(models.items(), 2)}
    parts |= {key.replace("text_encoder", "tokenizer"): _tokenizer() for key in models if key != "vae"}
    parts["unet" if name == "sdxl" else "transformer"] = denoiser(name, device, dtype)[0]
    pipe = cls(scheduler=scheduler, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def denoiser_of(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def generate(name, pipe):
    """Run `STEPS` steps without guidance, from the same noise in every dtype, and return the pixels."""
    shape, arguments = {
        "sdxl": ((1, CHANNELS, 4, 4), dict(height=8, width=8)),
        "sd3": ((1, CHANNELS, 6, 6), dict(height=6, width=6, max_sequence_length=TEXT_LENGTH)),
        "flux": ((1, 9, 4 * CHANNELS), dict(height=6, width=6, max_sequence_length=TEXT_LENGTH)),
        "wan": ((1, CHANNELS, 2, 8, 8), dict(height=16, width=16, num_frames=3, max_sequence_length=TEXT_LENGTH)),
    }[name]
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1)).half().to(pipe.vae.dtype)
    return pipe(PROMPT, latents=noise, num_inference_steps=STEPS, guidance_scale=1.0, output_type="pt", **arguments)[0]


def attentions_outside_the_denoiser(pipe):
    """How often `generate` calls SDPA in the text encoders and the VAE."""
    # Some releases of transformers have only eager attention for some of the T5 family.
    encoders = [model.config for key, model in pipe.components.items() if key.startswith("text_encoder")]
    layers = sum(config.num_hidden_layers for config in encoders if config._attn_implementation == "sdpa")
    # A VAE has one, in its middle block. Wan's decodes its two latent frames one by one.
    return layers + (2 if isinstance(pipe, diffusers.WanPipeline) else 1)
