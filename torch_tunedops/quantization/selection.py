"""Which linears of a model go to 8 bits."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from torch_tunedops.quantization.layer import QuantizedLinear
from torch_tunedops.quantization.readers import weights_read_by

NARROWEST = 128
"""A linear with fewer inputs or outputs does not fill one tile of the kernels, and holds little of a model's memory."""

_SENSITIVE = re.compile(r"(?<![a-z])(emb|embed[a-z]*|mod|modulation|adaln|norm|router)(?![a-z])")
"""Words in a module's name. They find what sits inside the blocks, such as `img_mod`, `norm1` or `time_emb_proj`."""

_COMPILED = "_orig_mod"
"""The child in which the result of `torch.compile` holds the model."""


def select(model: nn.Module, skip: Iterable[str]) -> dict[str, nn.Linear]:
    """Return the linears that should be 8-bit by name, also those that already are."""
    modules = dict(model.named_modules(remove_duplicate=False))
    spared = _named(modules, skip) | set(_tied(modules))
    for name, module in modules.items():
        spared.update(_join(name, child) for child in _spared_by(module))
    stacks = {name for name, module in modules.items() if _is_stack(module)}

    def suits(name: str) -> bool:
        lineage = _lineage(name)
        sensitive = _SENSITIVE.search(name.replace(_COMPILED, "").lower())
        return spared.isdisjoint(lineage) and not sensitive and not (stacks and stacks.isdisjoint(lineage))

    linears = {name: module for name, module in modules.items() if _is_large_linear(module)}
    unsuited = {module for name, module in linears.items() if not suits(name)}  # A module may have several names.
    return {name: linears[name] for name, module in model.named_modules() if name in linears and module not in unsuited}


def _is_large_linear(module: nn.Module) -> bool:
    """A subclass has behaviour of its own, and pruning or a weight norm computes the weight anew for each call."""
    return (
        isinstance(module, nn.Linear)
        and type(module) in (nn.Linear, QuantizedLinear)
        and "weight" in dict(module.named_parameters(recurse=False))
        and min(module.in_features, module.out_features) >= NARROWEST
    )


def _is_stack(module: nn.Module) -> bool:
    """Say whether this is a list of blocks. What is outside all of them embeds the input or projects the output."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    entries = [getattr(entry, "base_layer", entry) for entry in module.children()]  # A LoRA does not make a block.
    alike = isinstance(module, nn.ModuleList) or len({type(entry) for entry in entries}) == 1
    return alike and any(list(x.children()) for x in entries) and not any(isinstance(x, nn.Linear) for x in entries)


def _spared_by(module: nn.Module) -> Iterator[str]:
    """Yield the names, from `module` down, of what its code or its library's declarations keep out of 8 bits."""
    cls: type = type(module)
    yield from weights_read_by(cls)
    yield from _declared(module, "adapter_layer_names")  # PEFT's adapters, and the copies of layers that it trains.
    patterns = [
        rf"(^|\.){re.escape(name)}(\.|$)"
        for name in _declared(module, "_keep_in_fp32_modules") + _declared(module, "_keep_in_fp32_modules_strict")
    ] + _declared(module, "_skip_layerwise_casting_patterns")
    if patterns:
        yield from (name for name, _ in module.named_modules() if any(re.search(x, name) for x in patterns))


def _declared(module: nn.Module, attribute: str) -> list[str]:
    """A wrapper that forwards attributes to its model does not declare them itself."""
    names = vars(module).get(attribute, getattr(type(module), attribute, None)) or ()
    return [names] if isinstance(names, str) else list(names)


def _tied(modules: dict[str, nn.Module]) -> Iterator[str]:
    owners: dict[nn.Parameter, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            owners[parameter][module] = name
    for sharing in owners.values():
        if len(sharing) > 1:
            yield from (name for module, name in sharing.items() if isinstance(module, nn.Linear))


def _named(modules: dict[str, nn.Module], skip: Iterable[str]) -> set[str]:
    if isinstance(skip, str):
        raise TypeError(f"skip must be a list of module names, but is a string: write skip=[{skip!r}]")
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a list of module names, but is {skip!r}")
    found = set()
    for pattern in skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold module names, but has an entry of type {type(pattern).__name__}")
        matches = [name for name in modules if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            endings = [f"*.{pattern}"] if any(name.endswith(f".{pattern}") for name in modules) else []
            close = endings or difflib.get_close_matches(pattern, modules, n=1)
            hint = f": did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"skip has {pattern!r}, which names no module of the model{hint}")
        found.update(matches)
    return found


def _lineage(name: str) -> list[str]:
    """Return the names of a module and of all that hold it."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child
