"""The compiler options worth searching, for each vendor and kind of kernel."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

KERNEL_TYPES = ("vector", "cube", "mix")

_logger = logging.getLogger("torch_tunedops")
_BOOL = (False, True)


@dataclass(frozen=True)
class Option:
    """One vendor's view of an option.

    Attributes:
        legal: the values that it takes.
        defaults: the list to search for each kernel type that it applies to. An empty one leaves the option alone.
        arches: the prefixes of the architectures that have it.
    """

    legal: Sequence[Any]
    defaults: Mapping[str, tuple[Any, ...]]
    arches: tuple[str, ...] = ("",)

    def allows(self, value: object) -> bool:
        return any(type(value) is type(legal) and value == legal for legal in self.legal)  # True is not 1.


def _each(*values: Any, types: Iterable[str] = KERNEL_TYPES) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(types, values)


_MATRIX = ("cube", "mix")
_WARPS = (1, 2, 4, 8, 16, 32)

# On GPUs, `num_stages` only pipelines the loads that feed a `tl.dot`, so a vector kernel has no list for it.
OPTIONS: dict[str, dict[str, Option]] = {
    "cuda": {
        "num_warps": Option(_WARPS, {"vector": (4, 8, 2, 16), **_each(4, 8, types=_MATRIX)}),
        "num_stages": Option(range(17), {"vector": (), "cube": (3, 4, 2, 5), "mix": (3, 2, 4)}),
        "num_ctas": Option((1, 2, 4, 8, 16), _each()),
        "maxnreg": Option((None, *range(16, 257)), _each()),
    },
    "hip": {
        "num_warps": Option(_WARPS, {"vector": (4, 8, 2, 1), **_each(4, 8, types=_MATRIX)}),
        "num_stages": Option(range(17), {"vector": (), **_each(2, 1, types=_MATRIX)}),
        "waves_per_eu": Option(range(17), {"vector": (), **_each(0, 2, types=_MATRIX)}),
        "matrix_instr_nonkdim": Option((0, 16, 32), _each(0, 16, types=_MATRIX), ("gfx9",)),
        "kpack": Option((1, 2), {"cube": (1, 2), "mix": ()}, ("gfx90", "gfx94")),
    },
    "npu": {
        "num_stages": Option((1, 2), _each(2)),
        "multibuffer": Option(_BOOL, _each()),
        "enable_ubuf_saving": Option(_BOOL, _each(True, types=("vector", "mix"))),
        "unit_flag": Option(_BOOL, _each(False, types=_MATRIX)),
        "limit_auto_multi_buffer_of_local_buffer": Option(("no-limit", "no-l0c"), _each("no-l0c", types=_MATRIX)),
        "limit_auto_multi_buffer_only_for_local_buffer": Option(_BOOL, {"mix": (False,)}),
        "set_workspace_multibuffer": Option((2, 4), {"mix": (2, 4)}),
        "enable_hivm_auto_cv_balance": Option(_BOOL, {"mix": (True,)}),
        "tile_mix_vector_loop": Option((2, 4, 8), {"mix": (2, 4)}),
        "tile_mix_cube_loop": Option((2, 4, 8), {"mix": (2, 4)}),
    },
}
NAMES = frozenset(name for options in OPTIONS.values() for name in options)


def check_kernel_type(kernel_type: object) -> str:
    """Return the type's usual spelling, or raise `ValueError`."""
    if kernel_type == "mixcv":
        return "mix"
    if kernel_type not in KERNEL_TYPES:
        raise ValueError(f"kernel_type must be one of {', '.join(map(repr, KERNEL_TYPES))}; got {kernel_type!r}")
    return str(kernel_type)


def check_list(kernel_type: str, name: str, values: object) -> tuple[Any, ...]:
    """Return an option's list, or raise `ValueError` for what no vendor takes. A lone value is a list of one."""
    known = [item for options in OPTIONS.values() for item in options.items() if kernel_type in item[1].defaults]
    views = [option for other, option in known if other == name]
    if not views:
        legal = ", ".join(sorted({other for other, _ in known}))
        raise ValueError(f"{name!r} is not an option of a {kernel_type} kernel; the options are {legal}")
    listed = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    if not listed or not all(any(option.allows(value) for option in views) for value in listed):
        legal = _spell(list(dict.fromkeys(value for option in views for value in option.legal)))
        raise ValueError(f"{name} takes a list of values among {legal}; got {values!r}")
    return tuple(dict.fromkeys(listed))


def _spell(values: list[Any]) -> str:
    words = [repr(value) for value in values]
    return ", ".join(words if len(words) <= 8 else [*words[:3], "...", words[-1]])


@dataclass(frozen=True)
class Backend:
    """A Triton backend. `fields` names what its installed release accepts, or is None if nothing is compiled."""

    name: str
    arch: str
    fields: Collection[str] | None

    @classmethod
    def of(cls, target: GPUTarget) -> Backend:
        options = triton.compiler.make_backend(target).parse_options({})
        return cls(target.backend, str(target.arch), frozenset(field.name for field in dataclasses.fields(options)))

    def has(self, name: str) -> bool:
        return self.fields is None or name in self.fields

    def default_lists(self, kernel_type: str) -> dict[str, tuple[Any, ...]]:
        return {
            name: option.defaults[kernel_type]
            for name, option in OPTIONS.get(self.name, {}).items()
            if option.defaults.get(kernel_type) and self.arch.startswith(option.arches) and self.has(name)
        }

    def objection(self, name: str, value: object) -> str | None:
        """Say why an option of `NAMES` cannot take `value` here, if it cannot."""
        if self.name not in OPTIONS:  # We have no table for this vendor, so its own class is all there is to go by.
            return None if self.has(name) else f"the {self.name} backend has no such option"
        option = OPTIONS[self.name].get(name)
        if option is None or not self.arch.startswith(option.arches):
            return f"it is not an option of {self.name} {self.arch}"
        if not self.has(name):
            return f"the installed release of the {self.name} backend lacks it"
        return None if option.allows(value) else f"{self.name} takes {_spell(list(option.legal))}"

    def usable(self, kernel: str, lists: Mapping[str, Sequence[Any]]) -> dict[str, tuple[Any, ...]]:
        """Return what applies here of `lists`, and log the rest."""
        kept = {}
        for name, values in lists.items():
            objections = {value: self.objection(name, value) for value in values}
            if refused := [value for value in values if objections[value]]:
                # Another vendor's option is to be expected. One of this vendor's that has no effect is not.
                level = logging.WARNING if name in OPTIONS.get(self.name, {}) and not self.has(name) else logging.INFO
                _logger.log(level, "%s: leaving out %s=%s: %s", kernel, name, refused, objections[refused[0]])
            if len(refused) < len(values):
                kept[name] = tuple(value for value in values if not objections[value])
        return kept


INTERPRETER = Backend("cuda", "interpreter", None)
"""The interpreter ignores options. It gets NVIDIA's, so that a space looks as it would on a GPU."""
