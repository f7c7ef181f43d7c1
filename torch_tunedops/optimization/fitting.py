"""What denoisers and VAEs have in common: compiled blocks, and attention on our kernels in the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import nn

from torch_tunedops._compat import calling
from torch_tunedops.optimization.adapters import Adapter, adapt, adapter_of, can_adapt
from torch_tunedops.optimization.attention import Routed, attention_modules
from torch_tunedops.optimization.blocks import Compiled
from torch_tunedops.optimization.graphs import Options
from torch_tunedops.optimization.report import Outcome


def set_up(
    model: nn.Module, blocks: Sequence[nn.Module], precision: str, options: Options = (), tolerance: float = 0.0
) -> Outcome:
    """Compile `blocks`, of which there may be none. What an earlier call set up is replaced, or kept if it is equal."""
    outcome = Outcome()
    if any(map(calling.is_compiled, model.modules())):
        outcome.left.append("it is compiled already, so its blocks and their attention keep that backend and precision")
        return outcome
    wanted: dict[nn.Module, Adapter] = {x: Adapter() for x in model.modules() if isinstance(adapter_of(x), Routed)}
    compiled = {block: _compiled(block, precision, tolerance, options) for block in blocks if can_adapt(block)}
    covered = {module for block in compiled for module in block.modules()}
    wanted |= {module: Routed(precision, tolerance) for module in attention_modules(model) if module not in covered}
    wanted |= compiled
    for module in filter(can_adapt, wanted):
        adapt(module, wanted[module])

    if foreign := [module for module in {*wanted, *blocks} if not can_adapt(module)]:
        outcome.left.append(f"other code has replaced the forward of {counted(foreign)}")
    if compiled:
        outcome.done.append(f"{counted(list(compiled))} to be compiled in the first call")
    if any(adapter.has_hooked_layers() for adapter in compiled.values()):
        outcome.left.append("a block runs eagerly for as long as its layers have hooks, as when they are offloaded")
    if any(map(can_adapt, wanted)):
        outcome.done.append(
            f"{precision} attention" + f" that may skip blocks, up to an error of {tolerance:g}" * (tolerance > 0)
        )
    return outcome


def _compiled(block: nn.Module, precision: str, tolerance: float, options: Options) -> Compiled:
    old = adapter_of(block)
    if isinstance(old, Compiled) and (old.precision, old.tolerance) == (precision, tolerance):
        return old
    return Compiled(block, precision, tolerance, options)


def counted(modules: Sequence[nn.Module]) -> str:
    counts = Counter(type(module).__name__ for module in modules)
    return " and ".join(f"{count} {name}" for name, count in sorted(counts.items()))
