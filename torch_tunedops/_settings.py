"""Process-wide settings: explicit values first, then TUNEDOPS_* variables, then defaults."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

# The first value of each is its default.
_CHOICES = {
    "tune": ("quick", "max", "off"),
    "native": ("race", "never", "always"),
    "attention_precision": ("exact", "int8", "fp8"),
}
_PATHS = {"cache_dir": "folder", "misses_file": "file"}
_VARIABLES = {name: f"TUNEDOPS_{name.upper()}" for name in ("cache_dir", *_CHOICES, "misses_file")}


@dataclass(frozen=True)
class Settings:
    """The values in force. `cache_dir` is absolute, or None if none is set and the user has no home folder."""

    cache_dir: Path | None
    tune: str
    native: str
    attention_precision: str
    misses_file: Path | None


# Both are replaced and never mutated, so that readers need no lock.
_explicit: dict[str, Any] = {}
_memo: tuple[object, Any] = (None, None)

_encode = getattr(os.environ, "encodekey", str)
_CACHE_DIR, _TUNE, _NATIVE, _PRECISION, _MISSES = map(_encode, _VARIABLES.values())


def current() -> Settings:
    """Return the settings in force: the same object for as long as nothing changes."""
    global _memo
    try:
        # Every op call comes through here, and `os.environ.get` takes a microsecond for each unset name.
        raw = os.environ._data  # type: ignore[attr-defined]
    except AttributeError:  # Someone has swapped `os.environ` for a plain mapping.
        if (resolved := _resolve()) != _memo[1]:
            _memo = (None, resolved)
        return _memo[1]
    inputs = (_explicit, raw.get(_CACHE_DIR), raw.get(_TUNE), raw.get(_NATIVE), raw.get(_PRECISION), raw.get(_MISSES))
    seen, resolved = _memo
    if inputs != seen:
        resolved = _resolve()
        _memo = (inputs, resolved)
    return resolved


class _Restore:
    """Undoes one call of `settings` when a `with` block ends."""

    def __init__(self, names: frozenset[str], before: dict[str, Any]) -> None:
        self._names = names
        self._before = {name: value for name, value in before.items() if name in names}

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        global _explicit
        _explicit = {name: value for name, value in _explicit.items() if name not in self._names} | self._before


def settings(**values: str | os.PathLike[str] | None) -> _Restore:
    """Change settings for the whole process, at once. In a `with` statement, the change ends with the block.

    Args:
        cache_dir: where winners are kept.
        tune: "quick" (a search of seconds on first call), "max" (the whole space) or "off" (cache and tables only).
        native: "race" (PyTorch's kernel is a candidate), "never" (ours or an error) or "always" (the off switch).
        attention_precision: "exact", "int8" or "fp8".
        misses_file: where `tune="off"` records the calls that have no winner, for `tunedops tune`. None: nowhere.

    Raises:
        ValueError: for an unknown name or value. Nothing changes then.
    """
    global _explicit
    parsed = {}
    for name, value in values.items():
        if name.lower() not in _VARIABLES:
            raise ValueError(f"unknown setting {name!r}; the settings are {', '.join(_VARIABLES)}")
        parsed[name.lower()] = _parse(name.lower(), value, label=name)
    restore = _Restore(frozenset(parsed), _explicit)
    _explicit = _explicit | parsed
    return restore


def _resolve() -> Settings:
    values = dict(_explicit)
    for name, variable in _VARIABLES.items():
        if name not in values:
            text = os.environ.get(variable, "")
            values[name] = _parse(name, text, label=variable) if text.strip() else _default(name)
    return Settings(**values)


def _parse(name: str, value: object, label: str) -> str | Path | None:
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


def _default(name: str) -> str | Path | None:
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
