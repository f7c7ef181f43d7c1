"""The backend that `torch.compile` finds through the `torch_dynamo_backends` entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_tunedops import _settings
from torch_tunedops._compat import compiler, toolchain
from torch_tunedops.compiler import codegen, decisions, layerwise_casting, prefetch
from torch_tunedops.compiler.driver import rewrite
from torch_tunedops.compiler.rewrites import REWRITES
from torch_tunedops.compiler.values import example
from torch_tunedops.library.fingerprint import source_digest
from torch_tunedops.tuning.progress import warn_once

_CACHE_KEYS = "unsafe_marked_cacheable_functions"
"""An option of Inductor's whose values go into the keys of the compile caches."""

_SETTINGS = ("attention_precision", "attention_tolerance")
"""Those that an option can set for one model."""


class _Backend:
    __name__ = "tuned"

    def __init__(self) -> None:
        self._with_cudagraphs: Any = None

    def __call__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> Callable[..., Any]:
        rest = {name.replace("-", "_"): value for name, value in (options or {}).items()}
        skip, force = _skipped(rest.pop("skip_rewrites", ())), rest.pop("force_rewrites", None)
        if not isinstance(force, bool | None):
            raise TypeError(f"force_rewrites must be True or False, but is {force!r}")
        own = {name: value for name in _SETTINGS if (value := rest.pop(name, None)) is not None}
        pinned = _settings.pinning(**own)
        if own and compiler.is_ahead_of_time():
            raise ValueError(f"a saved graph cannot keep the option {min(own)}: use tt.settings when it runs")
        # `torch.compile` refuses `mode` beside `options`, so the mode can be an option too.
        inductor, inductor_config = (
            compiler.inductor(rest.pop("mode", mode), rest, **others),
            compiler.inductor_config(),
        )
        if fault := _beyond_inductor(module):
            warn_once(("uncompiled", fault), f'backend="tuned" runs the model uncompiled, because {fault}')
            decisions.publish(_none_applied(fault))
            return pinned(module.forward) if own else module.forward
        # Our ops obey the settings as they run. But a replay calls no op, and a graph compiled while off has none.
        if inductor.config.get("triton.cudagraphs", inductor_config.triton.cudagraphs):
            self._with_cudagraphs = inductor
            compiler.guard_on(captured_settings)
        elif is_off():
            compiler.guard_on(is_off)

        if is_off():
            found = _none_applied('the setting native is "always"')
        else:
            with inductor_config.patch(inductor.config):  # Another option may imply this one.
                keep_rounding = inductor_config.emulate_precision_casts
            found = rewrite(module, force=force, skip=skip, keep_rounding=keep_rounding)
            pinned(prefetch.start)(module)
        # The rewritten graph is in those keys already. What our ops expand to, forward and backward, is not.
        keys = inductor.config.get(_CACHE_KEYS, getattr(inductor_config, _CACHE_KEYS))
        inductor.config[_CACHE_KEYS] = {**keys, __name__: source_digest()}
        codegen.register(_is_compiling)
        compiled: Callable[..., Any] = inductor(module, inputs)
        decisions.publish(found)  # Not sooner: Inductor may make Dynamo trace the frame again.
        return pinned(compiled) if own else compiler.serializable(compiled)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if self._with_cudagraphs is not None:
            self._with_cudagraphs.reset()
        self._with_cudagraphs = None


tuned = _Backend()
layerwise_casting.register()


def _beyond_inductor(module: torch.fx.GraphModule) -> str | None:
    """Say what Inductor lacks to compile this graph, if anything. A GPU's graph may hold scalars on the CPU."""
    devices = {x.device.type: x.device for x in map(example, module.graph.nodes) if isinstance(x, torch.Tensor)}
    if "cuda" in devices:
        compiler.settle_triton_cache(devices["cuda"])  # Inductor's may be writable where Triton's own is not.
        return toolchain.gpu_fault()
    if list(devices) == ["cpu"] and not compiler.has_cpp_compiler():
        return "Inductor finds no C++ compiler for the CPU: install one, such as g++, or set CXX"
    return toolchain.TRITON_FAULT if "xpu" in devices else None


def _none_applied(reason: str) -> list[decisions.Decision]:
    return [decisions.Decision(name, False, reason, "everywhere") for name in REWRITES]


def _skipped(names: Any) -> frozenset[str]:
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f"skip_rewrites must be a name or a list of names, but is {names!r}")
    for name in names:
        if not isinstance(name, str) or name not in REWRITES:
            raise ValueError(f"skip_rewrites has {name!r}, but the rewrites are {', '.join(REWRITES)}")
    return frozenset(names)


def _is_compiling() -> bool:
    """Say whether Inductor is at work for this backend, also on a backward graph."""
    return __name__ in getattr(compiler.inductor_config(), _CACHE_KEYS)


def is_off() -> bool:
    return _settings.current().native == "always"


def captured_settings() -> tuple[bool, str, float]:
    """Return the settings that a replay of a CUDA graph must share with its capture."""
    now = _settings.current()
    return now.native == "always", now.attention_precision, now.attention_tolerance
