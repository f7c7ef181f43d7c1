"""A small MLP, and ways to see what it ran."""

import torch
from torch import nn

import torch_tunedops as tt

DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
WIDTH = 128


def mlp(device="cpu", dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


def quantized_mlp(precision, *args, **kwargs):
    model = mlp(*args, **kwargs)
    assert tt.quantize(model, precision) == ["0", "2"]
    return model


def rows(device="cpu", dtype=torch.bfloat16):
    return torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def run(model, *args, products=2, **kwargs):
    """Call the model, and check how many of its products went through `scaled_linear`."""
    with torch.no_grad(), tt.trace() as calls:
        result = model(*args, **kwargs)
    # Outside the interpreter, a call on the CPU multiplies in 16 bits.
    assert sum(call.op in ("scaled_linear", "linear") for call in calls) == products
    return result


def snapshot(model):
    """All that `quantize` could change, in a form that `==` compares."""
    tensors = {name: (x.dtype, x.float().tolist()) for name, x in model.state_dict().items()}
    return [type(module) for module in model.modules()], tensors
