"""Let the package's modules load without Triton: their `import triton` gets a placeholder, with which no kernel runs.

Only they see it. An entry in `sys.modules` would make PyTorch and other libraries believe that Triton is installed.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = __name__.partition(".")[0]


class _Placeholder:
    """Stands for any name in Triton, and for any kernel. It is false, as Triton's switches are by default."""

    __version__ = "none"

    @staticmethod
    def constexpr(value: object) -> SimpleNamespace:
        """The references share some constants with the kernels."""
        return SimpleNamespace(value=value)

    def __getattr__(self, name: str) -> _Placeholder:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> _Placeholder:
        return self

    def __bool__(self) -> bool:
        return False


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    if level == 0 and name.partition(".")[0] == "triton":
        return _Placeholder()
    return builtins.__import__(name, globals, locals, fromlist, level)


class _Importer(SourceFileLoader):
    """Finds our modules as usual, and runs them with `_import` behind their import statements."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name.startswith(f"{_PACKAGE}.") else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)


def install() -> None:
    sys.meta_path.insert(0, _Importer)
