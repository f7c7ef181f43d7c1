"""The decorator, and the checks of its arguments. Nothing here asks for a device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Heuristics

from torch_tunedops._compat import toolchain
from torch_tunedops.arch import options
from torch_tunedops.autotune.definition import Definition
from torch_tunedops.autotune.source import layers
from torch_tunedops.autotune.tuned import TunedKernel
from torch_tunedops.tuning.progress import logger

_PRUNING = ("early_config_prune", "perf_model", "top_k")


def max_autotune(
    configs: Iterable[Any],
    key: Sequence[str],
    kernel_type: str = "mix",
    *,
    reference: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., object] | None = None,
    cache_results: bool = True,
    **option_lists: Any,
) -> Callable[[Any], TunedKernel]:
    """Tune a Triton kernel over `configs` crossed with compiler options. Goes where `@triton.autotune` does.

    The search runs on copies of the arguments, checks each config's result, and saves its winner on disk. Afterwards
    the kernel's `best_config` is the config that ran, and its `gain` the speed-up over the first of `configs`.

    Args:
        configs: a few base `triton.Config`s.
        key: the arguments whose values call for a search of their own. Tensor dtypes always do.
        kernel_type: "vector" (no `tl.dot`), "cube" (mostly `tl.dot`) or "mix". It selects the default option lists.
        reference: takes a dict of the call's arguments, and returns a dict from the names of its outputs to what
            they should hold afterwards. Without one, configs are checked against each other.
        prune_configs_by, reset_to_zero, restore_value, pre_hook, post_hook: as for `triton.autotune`.
        warmup, rep, use_cuda_graph, do_bench, cache_results: accepted and logged. The search has its own timer, and
            always saves its winners.
        **option_lists: the values to try for a compiler option, such as `num_warps=[4, 8]`. A list beats a base
            config's value, which beats the default list. Other vendors' options are left out.

    Raises:
        ValueError: for an unknown kernel type, option, option value or argument name.
        ImportError: if Triton is missing or too old.
    """
    if toolchain.TRITON_FAULT is not None:
        raise ImportError(f"max_autotune needs Triton, but {toolchain.TRITON_FAULT}")
    kernel_type = options.check_kernel_type(kernel_type)
    lists = {name: options.check_list(kernel_type, name, values) for name, values in option_lists.items()}
    bases = list(configs or ()) or [triton.Config({})]
    if not all(isinstance(base, triton.Config) for base in bases):
        raise TypeError(f"configs must be a list of triton.Config; got {bases!r}")
    pruning = _checked_pruning(prune_configs_by or {})
    for name, hook in {"reference": reference, "pre_hook": pre_hook, "post_hook": post_hook}.items():
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be a function; got {hook!r}")
    timer = {"warmup": warmup, "rep": rep, "use_cuda_graph": use_cuda_graph or None, "do_bench": do_bench}
    unused = [name for name, value in timer.items() if value is not None] + ([] if cache_results else ["cache_results"])

    def decorate(fn: Any) -> TunedKernel:
        *wrappers, function = layers(fn)
        if (
            not wrappers
            or not inspect.isfunction(function)
            or not all(isinstance(w, Heuristics) for w in wrappers[:-1])
        ):
            raise TypeError(f"max_autotune goes directly above @triton.jit or @triton.heuristics; got {fn!r}")
        given = {"key": key, "reset_to_zero": reset_to_zero, "restore_value": restore_value}
        keyed, zeroed, restored = (_checked_names(label, names, fn.arg_names) for label, names in given.items())
        for base in bases:
            for name, value in base.all_kwargs().items():
                if name in options.NAMES and name not in fn.arg_names:
                    options.check_list("mix", name, [value])  # Every option applies to this type.
        if unused:
            message = "%s: max_autotune does its own timing and always saves winners, so it does not use %s"
            logger.warning(message, function.__name__, ", ".join(unused))
        return TunedKernel(
            Definition(fn, bases, keyed, kernel_type, lists, pruning, zeroed, restored, pre_hook, post_hook, reference)
        )

    return decorate


def _checked_names(label: str, names: Sequence[str] | None, parameters: Sequence[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names or ())
    if unknown := [name for name in listed if name not in parameters]:
        raise ValueError(f"{label} names {unknown}, but the kernel's arguments are {', '.join(parameters)}")
    return listed


def _checked_pruning(pruning: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in pruning if name not in _PRUNING]:
        raise ValueError(f"prune_configs_by has {unknown}, but its fields are {', '.join(_PRUNING)}")
    given = {name: value for name, value in pruning.items() if value is not None}
    top_k = given.get("top_k", 1.0)
    if not ((isinstance(top_k, int) and top_k >= 1) or (isinstance(top_k, float) and 0 < top_k <= 1)):
        raise ValueError(f"top_k must be a positive int, or a fraction of the space up to 1.0; got {top_k!r}")
    return given
