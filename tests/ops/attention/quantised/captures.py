"""The attention calls of trained models, on inputs that are made here."""

import functools
import math

import torch
import transformers

from tests.ops.attention.oracle import DEVICE, Call

DINOV2, WHISPER = "facebook/dinov2-small", "openai/whisper-tiny"


def picture(side):
    """A sun in a graded sky, over striped ground with a chequered house. Normalised as for ImageNet."""
    y, x = torch.meshgrid(*2 * [torch.linspace(0, 1, side)], indexing="ij")
    image = torch.stack([0.3 + 0.6 * y, 0.5 + 0.3 * y * x, 1 - 0.4 * y])
    ground = y > 0.65 + 0.05 * torch.sin(9 * x)
    house = ((x - 0.3).abs() < 0.15) & ((y - 0.6).abs() < 0.15)
    for shape, colour in [
        (torch.hypot(x - 0.75, y - 0.2) < 0.1, (1.0, 0.9, 0.2)),
        (ground, (0.2, 0.6, 0.2)),
        (ground & (torch.sin(40 * (x - 0.5) / y) > 0), (0.4, 0.3, 0.1)),
        (house, (0.9, 0.9, 0.8)),
        (house & (torch.sin(50 * x) * torch.sin(50 * y) > 0.2), (0.1, 0.1, 0.3)),
        ((y < 0.45) & (y - 0.25 > (x - 0.3).abs()), (0.7, 0.1, 0.1)),
    ]:
        image[:, shape] = torch.tensor(colour)[:, None]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (image - mean) / deviation


def sound(rate, seconds=30):
    """Fading notes with overtones, and every five seconds a chirp and then a pause."""
    time = torch.arange(rate * seconds, dtype=torch.float64) / rate
    pitch = 110 * 2 ** ((3 * time).floor() * 7 % 24 / 12)
    notes = sum(torch.sin(2 * math.pi * n * pitch * time) / n for n in range(1, 9)) * torch.exp(-4 * (3 * time % 1))
    chirp = torch.sin(2 * math.pi * (200 + 400 * (time % 5)) * (time % 5))
    return (0.2 * notes + 0.1 * chirp).float() * (time % 5 < 4.3)


@functools.cache
def captured(name, side=224 if DEVICE == "cpu" else 518):
    """Return each encoder layer's call, in float32."""
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32)
    if name == WHISPER:
        extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
        features = extract(sound(extract.sampling_rate).numpy(), sampling_rate=extract.sampling_rate).input_features
        model, inputs = model.encoder, torch.as_tensor(features[0])
    else:
        inputs = picture(side)
    with torch.no_grad(), _Recorder() as recorder:
        model.to(DEVICE)(inputs[None].to(DEVICE))
    assert len(recorder.calls) == model.config.num_hidden_layers
    return recorder.calls


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            assert kwargs.get("attn_mask") is None and not kwargs.get("is_causal")
            self.calls.append(Call(*args, scale=kwargs.get("scale")))
        return function(*args, **kwargs)
