"""Random data to check configs on, since a call's own, such as a warm-up's zeros, may not tell them apart."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from torch_tunedops.autotune.access import Access
from torch_tunedops.autotune.agreement import as_bytes
from torch_tunedops.autotune.arguments import BEHIND, Copies, Region
from torch_tunedops.autotune.definition import Definition

_CHUNK = 1 << 22
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Draw:
    """One set of random data. `noise` is the relative amount by which wide floats move up or down."""

    wide: bool
    noise: float = 0.0


class Probe:
    """Replaces the data in the copies of a call's inputs. What decides addresses, masks or branches stays as it is.

    Attributes:
        inputs: the regions that the kernel loads from.
        replaced: those of them that `fill` overwrites.
        scalars: other values for the arguments that are zero, and so may hide a term of the result.
    """

    def __init__(self, copies: Copies, definition: Definition, access: Access) -> None:
        # Any input may reach an address by way of memory that the kernel both stores to and is steered by.
        relayed = access.steers & access.stores & {*access.pointers, BEHIND}
        free = set(definition.parameters) - {*access.guides, *definition.key, *definition.constexprs}
        # Triton compiles one kernel for all multiples of 16. A heuristic may turn any scalar into a branch.
        others = {} if definition.heuristics else {float: 0.5} if relayed else {float: 0.5, int: 16}
        arguments = copies.arguments().items()
        self.scalars = {name: others[type(x)] for name, x in arguments if name in free and type(x) in others and not x}
        self.inputs = [region for region in copies.regions if region.names & {*access.loads, BEHIND}]
        fixed = {*access.steers, *definition.reset_to_zero}
        self.replaced = [r for r in self.inputs if not (relayed or r.names & fixed or r.patches) and _dtype(r)]
        self._signed = {
            region: not access.needs_positive or any(map(_has_negatives, region.tensors))
            for region in self.replaced
            if region.tensors[0].is_floating_point()
        }

    def fill(self, draw: Draw) -> None:
        """Write the same numbers each time."""
        for seed, region in enumerate(self.replaced):
            generator = torch.Generator(region.device).manual_seed(seed)
            dtype = region.tensors[0].dtype
            for twin, _ in region.pairs():
                for chunk in twin[: len(twin) - len(twin) % dtype.itemsize].view(dtype).split(_CHUNK):
                    values, coins = torch.rand(
                        2, len(chunk), generator=generator, device=region.device, dtype=torch.float32
                    )
                    if dtype.is_floating_point:
                        values = 2 * values - 1 if self._signed[region] else values
                        if draw.wide:
                            values = _widened(values) * (1 + draw.noise * (coins - 0.5).sign())
                    elif draw.wide and dtype != torch.bool:
                        values = values * min(torch.iinfo(dtype).max, 1 << 15)
                    else:
                        values = values < 0.5
                    chunk.copy_(values)


def _widened(values: torch.Tensor) -> torch.Tensor:
    """Spread values from -1 to 1 over a bell curve from -16 to 16, whose thin tails make ties for a maximum rare.

    They keep clear of the multiples of a quarter, so that noise carries none over a round threshold.
    """
    quarters = 23 * (0.9999 * values).erfinv()
    return (quarters + quarters.floor() + 0.5) / 8


def _has_negatives(tensor: torch.Tensor) -> bool:
    return bool(((tensor.half() if tensor.element_size() == 1 else tensor) < 0).any())


def _dtype(region: Region) -> torch.dtype | None:
    """Return the one dtype of a region's tensors, if they have one that can be filled."""
    dtype, *others = {tensor.dtype for tensor in region.tensors}
    return dtype if not others and (dtype in _FLOATS or not (dtype.is_floating_point or dtype.is_complex)) else None


def uniform(tensor: torch.Tensor) -> bool:
    rows = as_bytes(tensor)
    return bool((rows == rows[:1]).all())


def blank(tensor: torch.Tensor) -> bool:
    """Say whether a tensor holds several elements, which are all zero or all one floating-point number."""
    return tensor.numel() > 1 and uniform(tensor) and (tensor.is_floating_point() or not as_bytes(tensor)[0].any())


def has_numbers(tensor: torch.Tensor) -> bool:
    return not bool(tensor.isnan().all())
