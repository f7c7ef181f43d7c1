"""Settings: `with` blocks first, then plain calls, then TUNEDOPS_* variables, then the built-in values."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import platformdirs

from torch_tunedops._compat import autograd, pytorch

# The first value of each is its default.
_CHOICES = {
    "tune": ("quick", "max", "off"),
    "native": ("race", "never", "always"),
    "attention_precision": ("exact", "int8", "fp8"),
}
_PATHS = {"cache_dir": "folder", "misses_file": "file"}
_VARIABLES = {
    name: f"TUNEDOPS_{name.upper()}" for name in ("cache_dir", *_CHOICES, "attention_tolerance", "misses_file")
}


@dataclass(frozen=True)
class Settings:
    """The values in force. `cache_dir` is absolute, or None if none is set and the user has no home folder."""

    cache_dir: Path | None
    tune: str
    native: str
    attention_precision: str
    attention_tolerance: float
    misses_file: Path | None

    @property
    def approximates_attention(self) -> bool:
        return self.attention_precision != "exact" or self.attention_tolerance > 0


@dataclass(eq=False)
class _Block:
    """An entered `with` block. It is emptied when it ends, since tasks and other threads may hold it too."""

    values: dict[str, Any]
    backward_pass: int = field(default_factory=autograd.backward_pass)


@dataclass(eq=False)
class _Default:
    """The values of a call of `settings` whose result is alive, and so may yet be entered."""

    values: dict[str, Any]
    thread: int = field(default_factory=threading.get_ident)
    decided: threading.Event = field(default_factory=threading.Event)


_PATIENCE = 1.0
"""Seconds that another thread waits to learn whether a result that is kept will be entered. It waits only once."""

_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("tunedops_settings", default=())
_changing = threading.RLock()
# These are replaced and never mutated, so that readers need no lock. `_version` is replaced after any change.
_explicit: dict[str, Any] = {}
_kept: tuple[_Default, ...] = ()
_version = object()

_encode = getattr(os.environ, "encodekey", str)
_CACHE_DIR, _TUNE, _NATIVE, _PRECISION, _TOLERANCE, _MISSES = map(_encode, _VARIABLES.values())
_interned = functools.lru_cache(Settings)


def current() -> Settings:
    """Return the settings in force: the same object for as long as nothing changes."""
    found = _in_force()
    if autograd.is_recording():
        autograd.leave(found)
    return found


def _in_force() -> Settings:
    if (forward := autograd.left()) is not None:
        now = autograd.backward_pass()
        inner = [block.values for block in _blocks.get() if block.backward_pass == now]
        return _interned(**_merged(vars(forward), *inner)) if inner else forward
    try:
        # Every op call comes through here, and `os.environ.get` takes a microsecond for each unset name.
        get = os.environ._data.get  # type: ignore[attr-defined]
    except AttributeError:  # Someone has swapped `os.environ` for a plain mapping.
        return _resolve(_blocks.get(), _version, *map(os.environ.get, _VARIABLES.values()))
    return _resolve(
        _blocks.get(),
        _version,
        get(_CACHE_DIR),
        get(_TUNE),
        get(_NATIVE),
        get(_PRECISION),
        get(_TOLERANCE),
        get(_MISSES),
    )


@functools.lru_cache
def _resolve(blocks: tuple[_Block, ...], *_state: object) -> Settings:
    kept = _kept
    for default in kept:
        # Its caller may be about to enter it, and then it must not have reached this thread.
        default.decided.wait(0 if default.thread == threading.get_ident() else _PATIENCE)
        default.decided.set()
    overrides = [default.values for default in kept]  # Before `_explicit`, to which a default's values move.
    values = _merged(_explicit, *overrides, *(block.values for block in blocks))
    return _interned(**{name: values[name] if name in values else _from_environment(name) for name in _VARIABLES})


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    return {name: value for layer in layers for name, value in layer.items()}


def _leave_outer_settings() -> None:
    """A checkpoint around a block starts its second pass outside that block too."""
    if autograd.is_recording():
        with contextlib.suppress(ValueError):  # A bad variable, which the block may override.
            current()


def pinning(**values: str | float) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that runs each call as in a `with` block. It reuses its block, which is quicker."""
    block = _Block({name: _parse(name, value, label=name) for name, value in values.items()}, backward_pass=-1)

    def pinned(function: Callable[..., Any], *args: Any) -> Any:
        _leave_outer_settings()
        now = autograd.backward_pass()
        token = _blocks.set((*_blocks.get(), block if now == -1 else _Block(block.values, now)))
        try:
            return function(*args)
        finally:
            _blocks.reset(token)

    return lambda function: functools.partial(pinned, function)


class _Scope:
    """Holds values for this thread or task in a `with` block."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._open: list[_Block] = []

    @pytorch.run_eagerly
    def __enter__(self) -> None:
        _leave_outer_settings()
        self._open.append(block := _Block(self._values))
        _blocks.set((*(outer for outer in _blocks.get() if outer.values), block))

    @pytorch.run_eagerly
    def __exit__(self, *exception: object) -> None:
        global _version
        # A generator may end its block on another thread than it began it.
        block = ([block for block in _blocks.get() if block in self._open] or self._open)[-1]
        self._open.remove(block)
        block.values = {}
        _blocks.set(tuple(other for other in _blocks.get() if other.values))
        _version = object()


class _Change(_Scope):
    """The result of `settings`. Its values are the process's defaults unless it is entered."""

    def __init__(self, values: dict[str, Any]) -> None:
        global _kept, _version
        super().__init__(values)
        self._default = _Default(values)
        with _changing:
            _kept = (*_kept, self._default)
            _version = object()

    @pytorch.run_eagerly
    def __enter__(self) -> None:
        self._withdraw()
        super().__enter__()

    def __call__(self, function: object) -> NoReturn:
        self._withdraw()
        raise TypeError("settings(...) is not a decorator; write `with settings(...):` inside the function")

    @pytorch.hidden_from_dynamo
    def __del__(self) -> None:
        global _explicit
        with _changing:
            if self._default in _kept:
                values = self._default.values
                _explicit = _explicit | values
                for earlier in _kept[: _kept.index(self._default)]:
                    earlier.values = {name: value for name, value in earlier.values.items() if name not in values}
                self._withdraw()

    def _withdraw(self) -> None:
        global _kept, _version
        with _changing:
            self._default.values = {}
            _kept = tuple(default for default in _kept if default is not self._default)
            _version = object()
        self._default.decided.set()


autograd.carried.append(lambda: functools.partial(_Scope, vars(_in_force())))


@pytorch.run_eagerly
def settings(**values: str | float | os.PathLike[str] | None) -> contextlib.AbstractContextManager[None]:
    """Set the defaults of the whole process or, in a `with` statement, the values for this thread or task.

    Write the call inside the `with` statement: until its result is entered, it is a plain call.

    The backward pass of a call, and a checkpoint's second forward pass, have the settings of its first forward pass.

    Args:
        cache_dir: where winners are kept.
        tune: "quick" (a search of seconds on first call), "max" (the whole space) or "off" (cache and tables only).
        native: "race" (PyTorch's kernel is a candidate), "never" (ours or an error) or "always" (the off switch).
        attention_precision: "exact", "int8" or "fp8".
        attention_tolerance: the relative error in a head up to which long self-attention may skip blocks. 0: none.
        misses_file: where `tune="off"` records the calls that have no winner, for `tunedops tune`. None: nowhere.

    Raises:
        ValueError: for an unknown name or value. Nothing changes then.
    """
    parsed = {}
    for name, value in values.items():
        if name.lower() not in _VARIABLES:
            raise ValueError(f"unknown setting {name!r}; the settings are {', '.join(_VARIABLES)}")
        parsed[name.lower()] = _parse(name.lower(), value, label=name)
    return _Change(parsed)


def _from_environment(name: str) -> str | float | Path | None:
    text = os.environ.get(_VARIABLES[name], "")
    return _parse(name, text, label=_VARIABLES[name]) if text.strip() else _default(name)


def parse_tolerance(value: object, label: str = "attention_tolerance") -> float:
    """Take a number, or its text as in a variable."""
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 <= float(value) < math.inf:
                return abs(float(value))
    raise ValueError(f"{label} must be a finite number of 0 or more; got {value!r}")


def _parse(name: str, value: object, label: str) -> str | float | Path | None:
    if name == "attention_tolerance":
        return parse_tolerance(value, label)
    if name == "misses_file" and value is None:
        return None
    if name in _PATHS:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text.strip() or "\0" in text:
            raise ValueError(f"{label} must be a {_PATHS[name]}'s path, as a str or a Path; got {value!r}")
        # Absolute, so that it stays where it is when the program changes directory.
        return Path(os.path.abspath(os.path.expanduser(text)))
    if isinstance(value, str) and value.strip().lower() in _CHOICES[name]:
        return value.strip().lower()
    raise ValueError(f"{label} must be one of {', '.join(map(repr, _CHOICES[name]))}; got {value!r}")


def _default(name: str) -> str | float | Path | None:
    if name == "attention_tolerance":
        return 0.0
    if name in _CHOICES:
        return _CHOICES[name][0]
    if name == "misses_file":
        return None
    try:
        folder = platformdirs.user_cache_path("torch_tunedops", appauthor=False)
    except (OSError, RuntimeError, KeyError):
        return None
    # With no home, some releases of platformdirs raise and others leave a literal "~".
    return folder if folder.is_absolute() else None
