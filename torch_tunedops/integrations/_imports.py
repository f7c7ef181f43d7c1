"""Run a function once another library's module has been imported, without importing it."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback(module)` now if the module is loaded, and whenever it is loaded from here on.

    A callback that fails gives a warning: it must not break an import for someone who never asked for it.
    """
    sys.meta_path.insert(0, _Finder(name, callback))
    if sys.modules.get(name) is not None:
        _notify(callback, importlib.import_module(name))  # This waits for a thread that is still importing it.


def _notify(callback: Callback, module: ModuleType) -> None:
    try:
        callback(module)
    except Exception as error:
        warnings.warn(f"torch_tunedops could not hook into {module.__name__}: {error!r}", stacklevel=2)


class _Finder:
    """Lets the finders after it find one module, and stands between that module and its loader."""

    def __init__(self, name: str, callback: Callback) -> None:
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # The module ends up as it would have been without us.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _notify(self._callback, module)
