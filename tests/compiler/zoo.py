"""Every transformer in diffusers at a tiny size. Configs and inputs follow from the names of their parameters."""

import functools
import inspect
import re

import torch
from diffusers.models import transformers
from torch.utils._pytree import tree_map_only

from tests.integrations.tiny_models import randomised

HEADS, HEAD_DIM, WIDTH, TEXT, CHANNELS, WORDS, TOKENS = 2, 32, 64, 32, 4, 6, 16
LATENTS = {
    "tokens": (1, TOKENS, CHANNELS),
    "image": (1, CHANNELS, 8, 8),
    "video": (1, CHANNELS, 2, 4, 4),
    "frames": (1, 2, CHANNELS, 4, 4),
    "audio": (1, CHANNELS, TOKENS),
}
SETTINGS = {
    r"n(um)?_\w*(layers|blocks)|(mmdit_|n)layers|(dit_)?depth": 1,
    r"(\w+_)?(n|num|dit)_\w*heads": HEADS,
    r"\w*head_dim|d_kv": HEAD_DIM,
    r"(model_|dit_|embed_|caption_projection_)?dim|hidden_size|(audio_)?cross_attention_dim|d_model": WIDTH,
    r"\w*(ffn|ff|intermediate)_(\w+_)?(dim|size)|d_ff": WIDTH,
    r"(audio_|cond_)?(in|out|io)_(channels|visual_dim|dim)|latent_(dim|channels)": CHANNELS,
    r"\w*(text|joint_attention|pooled_projection|cap_feat|context_in|llm_features)_\w*dim2?|caption_channels": TEXT,
    r"time_(embed_)?(hidden_)?dim|image_embed_dim|approximator_hidden_dim|multiple_of": TEXT,
    r"(rope_)?axes_dims?(_rope)?|rope_dim(_list)?": (8, 12, 12),
    r"patch_size": None,
    r"norm_num_groups": 2,
    r"sample_size": 8,
}
"""None stands for the class's default, or for 2 where it has none."""


def noise(*shape):
    return torch.randn(shape).half().float()


def ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


def ids(count, axes=3):
    return torch.arange(count)[:, None].expand(count, axes).float()


def angles(count, width=HEAD_DIM):
    return noise(count, width), noise(count, width)


INPUTS = {
    r"timesteps?|timestep_r|r_timestep|t": lambda: torch.tensor([0.5]),
    r"encoder_hidden_states": lambda: noise(1, WORDS, TEXT),
    r"encoder_(attention_|hidden_states_)?mask": lambda: ones(1, WORDS),
    r"pooled_(projections|embeds)": lambda: noise(1, TEXT),
    r"img_ids": lambda: ids(TOKENS),
    r"txt_ids": lambda: ids(WORDS),
    r"img_shapes": lambda: [[(1, 4, 4)]],
    r"original_size|target_size|crop_coords": lambda: torch.tensor([[8, 8]]),
    r"return_dict": lambda: False,
}


def _transformer(latents, config=(), **inputs):
    """A function among `inputs` is called, and `...` leaves an input out."""
    return latents, dict(config), inputs


def _half():
    return torch.tensor([0.5])


def _wide_text():
    return noise(1, WORDS, WIDTH)


_FOUR_AXES = dict(img_ids=lambda: ids(TOKENS, 4), txt_ids=lambda: ids(WORDS, 4))
_ROTATED = dict(sample_width=4, sample_height=4, sample_frames=5, use_rotary_positional_embeddings=True)
_ADA = dict(norm_type="ada_norm_single", activation_fn="gelu-approximate", num_embeds_ada_norm=10)
_LTX2 = dict(audio_attention_head_dim=HEAD_DIM, rope_type="split")
_PACKED = dict(
    timestep_indices=lambda: torch.zeros(WORDS + TOKENS, dtype=torch.long),
    token_tags=lambda: torch.zeros(WORDS + TOKENS, dtype=torch.long),
    position_ids=lambda: ids(WORDS + TOKENS),
    text_indices=lambda: torch.arange(WORDS),
)

MODELS = {
    "AceStepTransformer1DModel": _transformer(
        "tokens",
        dict(in_channels=2 * CHANNELS, audio_acoustic_hidden_dim=CHANNELS),
        encoder_hidden_states=_wide_text,
        context_latents=lambda: noise(*LATENTS["tokens"]),
    ),
    "AllegroTransformer3DModel": _transformer("video", dict(sample_height=4, sample_width=4, sample_frames=2)),
    "AnyFlowFARTransformer3DModel": _transformer(
        "frames",
        dict(chunk_partition=(1, 1)),
        timestep=lambda: noise(1, 2),
        r_timestep=lambda: noise(1, 2),
        chunk_partition=[1, 1],
    ),
    "AnyFlowTransformer3DModel": _transformer("frames", timestep=lambda: noise(1, 2), r_timestep=lambda: noise(1, 2)),
    "AuraFlowTransformer2DModel": _transformer("image"),
    "BriaFibo2Transformer2DModel": _transformer(
        "image", dict(injection_layer_ids=(0,)), encoder_hidden_states=lambda: noise(1, 2, WORDS, TEXT)
    ),
    "BriaFiboTransformer2DModel": _transformer(
        "tokens", text_encoder_layers=lambda: [noise(1, WORDS, TEXT) for _ in range(2)]
    ),
    "BriaTransformer2DModel": _transformer("tokens"),
    "ChromaTransformer2DModel": _transformer("tokens"),
    "ChronoEditTransformer3DModel": _transformer("video"),
    "CogVideoXTransformer3DModel": _transformer("frames", _ROTATED, image_rotary_emb=lambda: angles(8)),
    "CogView3PlusTransformer2DModel": _transformer("image"),
    "CogView4Transformer2DModel": _transformer("image", dict(rope_axes_dim=(16, 16))),
    "ConsisIDTransformer3DModel": _transformer("frames", _ROTATED, image_rotary_emb=lambda: angles(8)),
    "Cosmos3OmniTransformer": _transformer(
        None,
        dict(vocab_size=8, latent_channel=CHANNELS, patch_latent_dim=4 * CHANNELS, rope_axes_dim=(6, 5, 5)),
        input_ids=lambda: torch.arange(WORDS),
        text_indexes=lambda: torch.arange(WORDS),
        position_ids=lambda: ids(WORDS + 8).t(),
        und_len=WORDS,
        sequence_length=WORDS + 8,
        vision_tokens=lambda: [noise(*LATENTS["video"])],
        vision_token_shapes=[(2, 2, 2)],
        vision_sequence_indexes=lambda: WORDS + torch.arange(8),
        vision_mse_loss_indexes=lambda: WORDS + torch.arange(8),
        vision_timesteps=lambda: noise(8),
        vision_noisy_frame_indexes=lambda: [torch.arange(2)],
    ),
    "CosmosTransformer3DModel": _transformer("video", dict(concat_padding_mask=False)),
    "DiTTransformer2DModel": _transformer("image", class_labels=lambda: torch.tensor([1])),
    "DreamLiteTransformer2DModel": _transformer("image", encoder_hidden_states=_wide_text),
    "EasyAnimateTransformer3DModel": _transformer("video"),
    "ErnieImageTransformer2DModel": _transformer(
        "image", text_bth=lambda: noise(1, WORDS, TEXT), text_lens=lambda: torch.tensor([WORDS])
    ),
    "Flux2Transformer2DModel": _transformer("tokens", dict(axes_dims_rope=(8,) * 4), guidance=_half, **_FOUR_AXES),
    "Flux3Transformer2DModel": _transformer("tokens", dict(axes_dims_rope=(8,) * 4), **_FOUR_AXES),
    "FluxTransformer2DModel": _transformer("tokens"),
    "GlmImageTransformer2DModel": _transformer(
        "image", prior_token_id=lambda: torch.arange(TOKENS)[None], prior_token_drop=lambda: ~ones(1)
    ),
    "HeliosTransformer3DModel": _transformer("video"),
    "HiDreamImageTransformer2DModel": _transformer(
        "image",
        dict(caption_channels=[TEXT, TEXT], llama_layers=[0, 1], max_resolution=(4, 4)),
        encoder_hidden_states_t5=lambda: noise(1, WORDS, TEXT),
        encoder_hidden_states_llama3=lambda: noise(2, 1, WORDS, TEXT),
        img_ids=...,
    ),
    "HunyuanDiT2DModel": _transformer(
        "image",
        dict(cross_attention_dim_t5=TEXT, text_len=WORDS, text_len_t5=WORDS, activation_fn="gelu-approximate"),
        encoder_hidden_states=_wide_text,
        encoder_hidden_states_t5=lambda: noise(1, WORDS, TEXT),
        text_embedding_mask=lambda: ones(1, WORDS),
        text_embedding_mask_t5=lambda: ones(1, WORDS),
        image_meta_size=lambda: noise(1, 6),
        style=lambda: torch.tensor([0]),
        image_rotary_emb=lambda: angles(TOKENS),
    ),
    "HunyuanImageTransformer2DModel": _transformer(
        "image", dict(rope_axes_dim=(16, 16), text_embed_2_dim=None), timestep_r=...
    ),
    "HunyuanVideo15Transformer3DModel": _transformer(
        "video",
        timestep_r=...,
        encoder_hidden_states_2=lambda: noise(1, WORDS, TEXT),
        encoder_attention_mask_2=lambda: ones(1, WORDS),
        image_embeds=lambda: noise(1, WORDS, TEXT),
    ),
    "HunyuanVideoFramepackTransformer3DModel": _transformer(
        "video",
        dict(has_clean_x_embedder=True, has_image_proj=True, image_proj_dim=TEXT),
        guidance=_half,
        image_embeds=lambda: noise(1, WORDS, TEXT),
        indices_latents=lambda: torch.arange(2),
        latents_clean=lambda: noise(*LATENTS["video"]),
        indices_latents_clean=lambda: torch.arange(2),
        latents_history_2x=lambda: noise(*LATENTS["video"]),
        indices_latents_history_2x=lambda: torch.arange(2),
        latents_history_4x=lambda: noise(1, CHANNELS, 4, 4, 4),
        indices_latents_history_4x=lambda: torch.arange(4),
    ),
    "HunyuanVideoTransformer3DModel": _transformer("video", guidance=_half),
    "Ideogram4Transformer2DModel": _transformer(
        "tokens",
        dict(mrope_section=(6, 5, 5)),
        encoder_hidden_states=lambda: noise(1, TOKENS, TEXT),
        position_ids=lambda: ids(TOKENS)[None].long(),
        segment_ids=lambda: ones(1, TOKENS).long(),
        indicator=lambda: 2 + torch.arange(TOKENS)[None] % 2,
    ),
    "JoyImageEditPlusTransformer3DModel": _transformer(
        None, hidden_states=lambda: noise(1, TOKENS, CHANNELS, 1, 2, 2), shape_list=[[(1, 4, 4)]]
    ),
    "JoyImageEditTransformer3DModel": _transformer("video"),
    "Kandinsky5Transformer3DModel": _transformer(
        None,
        hidden_states=lambda: noise(1, 2, 4, 4, CHANNELS),
        visual_rope_pos=lambda: [torch.arange(2)] * 3,
        text_rope_pos=lambda: torch.arange(WORDS),
    ),
    "Kandinsky6SRTransformer3DModel": _transformer(None, hidden_states=lambda: noise(1, 1, 8, 8, 2 * CHANNELS + 1)),
    "Kandinsky6Transformer3DModel": _transformer(
        None, dict(visual_cond=False), hidden_states=lambda: noise(1, 2, 4, 4, CHANNELS)
    ),
    "KandinskyS2VTransformer3DModel": _transformer(
        None,
        dict(in_audio_dim=TEXT, enable_framepack=False),
        hidden_states=lambda: noise(1, 2, 4, 4, CHANNELS),
        audio_hidden_states=lambda: noise(1, 2, TEXT),
        reference_hidden_states=lambda: noise(1, 1, 4, 4, CHANNELS),
        memory_hidden_states=lambda: [noise(1, 1, 4, 4, CHANNELS)] * 3,
        memory_rope_pos=lambda: [[torch.arange(n) for n in (1, 2, 2)]] * 3,
        visual_rope_pos=lambda: [torch.arange(2)] * 3,
        reference_rope_pos=lambda: [torch.arange(n) for n in (1, 2, 2)],
        text_rope_pos=lambda: torch.arange(WORDS),
        audio_rope_pos=lambda: torch.arange(2),
    ),
    "Krea2Transformer2DModel": _transformer(
        "tokens", encoder_hidden_states=lambda: noise(1, WORDS, 1, TEXT), position_ids=lambda: ids(WORDS + TOKENS)
    ),
    "LTX2VideoTransformer3DModel": _transformer(
        "tokens",
        _LTX2,
        audio_hidden_states=lambda: noise(*LATENTS["tokens"]),
        audio_encoder_hidden_states=lambda: noise(1, WORDS, TEXT),
        **dict(num_frames=1, height=4, width=4, audio_num_frames=TOKENS),
    ),
    "LTXVideoTransformer3DModel": _transformer("tokens", num_frames=1, height=4, width=4),
    "LatteTransformer3DModel": _transformer("video", _ADA | dict(video_length=2), encoder_attention_mask=...),
    "LongCatAudioDiTTransformer": _transformer("tokens"),
    "LongCatImageTransformer2DModel": _transformer("tokens"),
    "Lumina2Transformer2DModel": _transformer("image", dict(axes_dim_rope=(8, 12, 12))),
    "LuminaNextDiT2DModel": _transformer(
        "image",
        encoder_hidden_states=_wide_text,
        image_rotary_emb=lambda: torch.view_as_complex(noise(4, 4, HEAD_DIM // 2, 2)),
        cross_attention_kwargs=dict,
    ),
    "MiniMaxH3ImageTransformer2DModel": _transformer(
        None,
        dict(rope_freq_dim=4),
        hidden_states=lambda: noise(1, TOKENS, 4 * CHANNELS),
        image_indices=lambda: WORDS + torch.arange(TOKENS),
        pdd_step_index=0,
        **_PACKED,
    ),
    "MiniMaxH3Transformer3DModel": _transformer(
        None,
        dict(rope_freq_dim=4),
        hidden_states=lambda: noise(1, TOKENS - 4, 4 * CHANNELS),
        audio_hidden_states=lambda: noise(1, 4, CHANNELS),
        audio_indices=lambda: WORDS + torch.arange(4),
        video_indices=lambda: WORDS + torch.arange(4, TOKENS),
        **_PACKED,
    ),
    "MiniMaxMusic3RVQDepthDecoder": _transformer(None, inputs_embeds=_wide_text),
    "MiniMaxMusic3Transformer1DModel": _transformer(
        "audio", dict(condition_dim=TEXT, rotary_dim=16), encoder_hidden_states=lambda: noise(1, TOKENS, TEXT)
    ),
    "MochiTransformer3DModel": _transformer("video"),
    "MotifVideoTransformer3DModel": _transformer("video", dict(num_decoder_layers=0)),
    "NucleusMoEImageTransformer2DModel": _transformer("tokens", img_shapes=[(1, 4, 4)]),
    "OmniGenTransformer2DModel": _transformer(
        "image",
        dict(vocab_size=8, pad_token_id=0, rope_scaling=dict(short_factor=[1] * 16, long_factor=[1] * 16)),
        input_ids=lambda: torch.arange(WORDS)[None],
        input_img_latents=[],
        input_image_sizes={},
        attention_mask=lambda: ones(1, WORDS + 1 + TOKENS, WORDS + 1 + TOKENS).float(),
        position_ids=lambda: torch.arange(WORDS + 1 + TOKENS)[None],
    ),
    "OvisImageTransformer2DModel": _transformer("tokens"),
    "PAN2Transformer3DModel": _transformer("video"),
    "PRXTransformer2DModel": _transformer("image", dict(axes_dim=(16, 16))),
    "PixArtTransformer2DModel": _transformer("image"),
    "PriorTransformer": _transformer(
        None,
        dict(embedding_dim=TEXT, num_embeddings=WORDS),
        hidden_states=lambda: noise(1, TEXT),
        proj_embedding=lambda: noise(1, TEXT),
    ),
    "QwenImage21Transformer2DModel": _transformer(
        "tokens", img_mask=lambda: torch.arange(WORDS + TOKENS // 4)[None] >= WORDS
    ),
    "QwenImageTransformer2DModel": _transformer("tokens"),
    "RFD4ProteinaTransformer": _transformer(
        None,
        dict(
            token_dim=WIDTH,
            nheads=HEADS,
            pair_repr_dim=TEXT,
            tri_mult_c=TEXT,
            feats_seq=("xt_bb_ca",),
            feats_pair_repr=("xt_bb_ca_pair_dists",),
            feats_cond_seq=("time_emb_bb_ca",),
        ),
        bb_ca=lambda: noise(1, WORDS, 3),
        local_latents=lambda: noise(1, WORDS, CHANNELS),
        bb_ca_time=_half,
        local_latents_time=_half,
        padding_mask=lambda: ones(1, WORDS),
        conditioning=lambda: dict(is_in_context_conditioning=~ones(1, WORDS), supports_local_latent=ones(1, WORDS)),
        token_type=lambda: ones(1, WORDS).long(),
    ),
    "SD3Transformer2DModel": _transformer("image", dict(num_layers=2, qk_norm="rms_norm")),
    "SanaTransformer2DModel": _transformer("image"),
    "SanaVideoTransformer3DModel": _transformer("video"),
    "SanaWMLTX2RefinerTransformer3DModel": _transformer(
        "tokens",
        timestep=lambda: noise(1, TOKENS),
        video_rotary_emb=lambda: (noise(1, TOKENS, WIDTH), noise(1, TOKENS, WIDTH)),
    ),
    "SanaWMTransformer3DModel": _transformer(
        "video",
        dict(use_chunk_plucker_post_attn=False),
        timestep=lambda: noise(1, 1, 2),
        encoder_hidden_states=lambda: noise(1, 1, WORDS, TEXT),
    ),
    "SkyReelsV2Transformer3DModel": _transformer("video"),
    "StableAudio3DiTModel": _transformer(
        "audio", dict(cond_token_dim=TEXT, global_cond_dim=TEXT), global_hidden_states=lambda: noise(1, TEXT)
    ),
    "StableAudioDiTModel": _transformer(
        "audio",
        dict(global_states_input_dim=TEXT, cross_attention_input_dim=TEXT),
        global_hidden_states=lambda: noise(1, 1, TEXT),
        rotary_embedding=lambda: angles(TOKENS + 1, HEAD_DIM // 2),
    ),
    "T5FilmDecoder": _transformer(
        None,
        dict(input_dims=CHANNELS),
        encodings_and_masks=lambda: [(_wide_text(), ones(1, WORDS))],
        decoder_input_tokens=lambda: noise(*LATENTS["tokens"]),
        decoder_noise_time=_half,
    ),
    "Transformer2DModel": _transformer("image", dict(patch_size=None), encoder_hidden_states=_wide_text),
    "TransformerTemporalModel": _transformer("image", dict(cross_attention_dim=None), encoder_hidden_states=...),
    "WanAnimate2Transformer3DModel": _transformer(
        None,
        dict(in_dim=2 * CHANNELS, use_img_emb=False, text_len=WORDS),
        hidden_states=lambda: [noise(CHANNELS, 2, 4, 4)],
        condition_latents=lambda: [noise(CHANNELS, 2, 4, 4)],
        encoder_hidden_states=lambda: [noise(WORDS, TEXT)],
        kv_cache=lambda: transformers.transformer_wan_animate_2.WanAnimate2KVCache(1),
        kv_cache_mode="extract",
        seq_len=8,
        offset_grid_sizes=lambda: torch.tensor([[2, 2, 2]]),
    ),
    "WanAnimateTransformer3DModel": _transformer(
        None,
        dict(
            in_channels=2 * CHANNELS + 4,
            image_dim=None,
            motion_encoder_size=8,
            motion_encoder_channel_sizes={"4": 8, "8": 8},
            motion_style_dim=TEXT,
            motion_encoder_dim=TEXT,
            face_encoder_hidden_dim=TEXT,
            inject_face_latents_blocks=1,
        ),
        hidden_states=lambda: noise(1, 2 * CHANNELS + 4, 2, 4, 4),
        pose_hidden_states=lambda: noise(1, CHANNELS, 1, 4, 4),
        face_pixel_values=lambda: noise(1, 3, 1, 8, 8),
    ),
    "WanTransformer3DModel": _transformer("video"),
    "WanVACETransformer3DModel": _transformer(
        "video",
        dict(vace_layers=[0], vace_in_channels=CHANNELS),
        control_hidden_states=lambda: noise(*LATENTS["video"]),
    ),
    "ZImageTransformer2DModel": _transformer(
        None, x=lambda: [noise(CHANNELS, 1, 8, 8)], cap_feats=lambda: [noise(WORDS, TEXT)]
    ),
}


def _by_name(rules, function):
    for name, parameter in inspect.signature(function).parameters.items():
        for pattern, value in rules.items():
            if re.fullmatch(pattern, name):
                yield name, (parameter.default or 2) if value is None else value
                break


def transformer(name, device, dtype):
    """Return the model, and the arguments of a forward pass. Every dtype gets the same values."""
    cls, (latents, config, given) = getattr(transformers, name), MODELS[name]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = randomised(cls(**dict(_by_name(SETTINGS, cls.__init__)) | config), device, dtype)
        saved = {key: x.to(dtype) for key, x in model.named_buffers() if x.is_floating_point()}
        model.load_state_dict(saved, strict=False, assign=True)  # `from_pretrained` casts those that are saved.
        inputs = {"hidden_states": noise(*LATENTS[latents])} if latents else {}
        inputs |= dict(_by_name(INPUTS, cls.forward)) | given
        inputs = {key: x() if callable(x) else x for key, x in inputs.items() if x is not ...}

    def placed(key, x):
        return x.to(device, dtype if x.is_floating_point() and not re.search("rotary|ids", key) else x.dtype)

    return model, {key: tree_map_only(torch.Tensor, functools.partial(placed, key), x) for key, x in inputs.items()}
