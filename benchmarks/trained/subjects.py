"""The trained models, their inputs, and how two of their results are compared."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data import topics

import diffusers
import torch
import torch.nn.functional as F
import transformers

from torch_tunedops.cli.accuracy import error_between

Tensor = torch.Tensor

_PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "hubble_deep_field", "rocket")
_SIDE = 224
_IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_PASSAGES, _TOKENS = 8, 512
_SAMPLES, _STEPS = 8, 20


@dataclass(frozen=True)
class Subject:
    """`run` gives a model's result. `judge` takes one, and that of the float32 model, and names its figures."""

    model: torch.nn.Module
    inputs: str
    run: Callable[[torch.nn.Module], Tensor]
    judge: Callable[[Tensor, Tensor], dict[str, float]]


def features(name: str) -> Subject:
    import skimage.data  # No other subject needs scikit-image.

    images = torch.stack([_prepared(torch.tensor(getattr(skimage.data, title)())) for title in _PHOTOGRAPHS])
    return Subject(
        transformers.AutoModel.from_pretrained(name, dtype=torch.float32),
        f"the last hidden states for {len(images)} of scikit-image's photographs, at {_SIDE} x {_SIDE}",
        lambda model: model(images.to(model.device, model.dtype)).last_hidden_state.float(),
        judge_features,
    )


def judge_features(found: Tensor, exact: Tensor) -> dict[str, float]:
    cosines = F.cosine_similarity(found.double(), exact.double(), dim=-1)
    return {
        "relative_l2": error_between(found, exact).relative_l2,
        "mean_cosine": float(cosines.mean()),
        "worst_class_cosine": float(cosines[:, 0].min()),
    }


def _prepared(image: Tensor) -> Tensor:
    """Take the middle square of a grey or a colour image of bytes."""
    image = torch.atleast_3d(image).expand(-1, -1, 3).permute(2, 0, 1) / 255
    side = min(image.shape[1:])
    for dim in (1, 2):
        image = image.narrow(dim, (image.shape[dim] - side) // 2, side)
    return (F.interpolate(image[None], _SIDE, mode="bicubic", antialias=True)[0] - _IMAGENET[0]) / _IMAGENET[1]


def language(name: str) -> Subject:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    longest = sorted(set(topics.topics.values()), key=lambda text: (-len(text), text))[:_PASSAGES]
    texts = [" ".join(text.split()) for text in longest]
    tokens = tokenizer(texts, truncation=True, max_length=_TOKENS, return_tensors="pt").input_ids
    return Subject(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        f"the first {_TOKENS} tokens of the {_PASSAGES} longest help topics of Python {platform.python_version()}",
        lambda model: model(tokens.to(model.device), use_cache=False).logits[:, :-1].float().log_softmax(-1),
        lambda found, exact: judge_predictions(found, exact, tokens[:, 1:].to(found.device)),
    )


def judge_predictions(found: Tensor, exact: Tensor, following: Tensor) -> dict[str, float]:
    """The first two hold the logarithms of probabilities."""
    return {
        "perplexity": float((-found.gather(-1, following[..., None]).mean()).exp()),
        "divergence": float(F.kl_div(found, exact, reduction="none", log_target=True).sum(-1).mean()),
        "same_token": float((found.argmax(-1) == exact.argmax(-1)).float().mean()),
    }


def samples(name: str) -> Subject:
    scheduler = diffusers.DDIMScheduler.from_pretrained(name)
    scheduler.set_timesteps(_STEPS)
    noise = torch.randn(_SAMPLES, 3, 32, 32, generator=torch.Generator().manual_seed(0))

    def run(model: torch.nn.Module) -> Tensor:
        x = noise.to(model.device)
        for timestep in scheduler.timesteps:
            x = scheduler.step(model(x.to(model.dtype), timestep).sample.float(), timestep, x).prev_sample
        return (x.clamp(-1, 1) + 1) / 2

    inputs = f"{_SAMPLES} samples of {_STEPS} DDIM steps, from the same noise"
    return Subject(diffusers.UNet2DModel.from_pretrained(name), inputs, run, judge_images)


def judge_images(found: Tensor, exact: Tensor) -> dict[str, float]:
    """Pixels lie between 0 and 1."""
    decibels = -10 * (found - exact).square().flatten(1).mean(1).log10()
    return {"mean_psnr": float(decibels.mean()), "worst_psnr": float(decibels.min())}


SUBJECTS: dict[str, Callable[[str], Subject]] = {
    "facebook/dinov2-small": features,
    "HuggingFaceTB/SmolLM2-135M-Instruct": language,
    "google/ddpm-cifar10-32": samples,
}
