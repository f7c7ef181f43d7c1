"""Register with a library that is slow to import, once someone else has imported it."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` as the import of module `name` ends, or now if it has."""
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, _Watcher(name, callback))
    else:
        importlib.import_module(name)  # This waits for a thread that is still importing it.
        _call(name, callback)


def _call(name: str, callback: Callable[[], object]) -> None:
    """The import may be one that has nothing to do with our ops, so it must not fail for their sake."""
    try:
        callback()
    except Exception as error:
        warnings.warn(f"torch_tunedops could not register its ops with {name}: {error!r}", stacklevel=2)


class _Watcher:
    """Finds nothing itself. It stays on `sys.meta_path`, which another thread may be walking."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name: str | None = name
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self._loaded)  # type: ignore[assignment]
                return spec
        return None

    def _loaded(self) -> None:
        name, self._name = self._name, None
        if name is not None:
            _call(name, self._callback)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, loaded: Callable[[], None]) -> None:
        self._spec, self._loaded = spec, loaded
        self._original: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._original
        self._original.exec_module(module)
        self._loaded()
