"""Runs as each Python process under `tunedops run` starts, and turns the patches on once the process needs them.

It imports neither torch nor torch_tunedops before then. A program may set variables that those read on import, and
many child processes use neither.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType, TracebackType
from typing import Any

_STAND_INS = ("flash_attn", "flash_attn_3", "flash_attn_interface", "sageattention")


class _Trigger:
    """Waits for the end of torch's import, or for a look at a package that we stand in for."""

    def __init__(self, patches: Sequence[str]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if not self._patches:
            return None
        if name in _STAND_INS:
            return self._find_with(self._patch(), name, path)
        # If our package is what imports torch, it is not ready until its own import ends.
        if name == "torch_tunedops" or (name == "torch" and "torch_tunedops" not in sys.modules):
            spec = self._find_with(sys.meta_path[sys.meta_path.index(self) + 1 :], name, path)
            if spec is not None and hasattr(spec.loader, "exec_module"):
                spec.loader = _Loader(spec, self._patch)
            return spec
        return None

    def find_distributions(self, context: Any = None) -> list[Any]:
        if (getattr(context, "name", None) or "").lower().replace("-", "_") not in _STAND_INS:
            return []
        finders = [finder for finder in self._patch() if hasattr(finder, "find_distributions")]
        return [found for finder in finders for found in finder.find_distributions(context)]

    def invalidate_caches(self) -> None:
        """`importlib.metadata` expects this of a finder. Nothing is cached."""

    @staticmethod
    def _find_with(finders: Sequence[Any], name: str, path: Sequence[str] | None) -> Any:
        return next(filter(None, (x.find_spec(name, path) for x in finders if hasattr(x, "find_spec"))), None)

    def _patch(self) -> list[Any]:
        """Return the finders that this has added, which a search that is under way would miss."""
        patches, self._patches, before = self._patches, (), list(sys.meta_path)
        # A child process may be of another environment.
        if patches and importlib.util.find_spec("torch_tunedops") is not None:
            package = importlib.import_module("torch_tunedops")
            for patch in patches:
                getattr(package, f"patch_{patch}")()
            if "flash_attn" in patches:
                sys.excepthook = partial(_report, sys.excepthook)
        return [finder for finder in sys.meta_path if finder not in before]


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: Any, loaded: Callable[[], object]) -> None:
        self._spec, self._original, self._loaded = spec, spec.loader, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._original
        self._original.exec_module(module)
        self._loaded()


def _report(
    usual: Callable[..., object], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Name the way out after an error that ends the program. Python words some, such as that of a missing module."""
    usual(kind, error, trace)
    texts = [text for text in error.args if isinstance(text, str)]
    if any("flash_attn" in text or text.startswith("torch_tunedops does not support") for text in texts):
        print("To run without torch_tunedops' flash-attn, use `tunedops run --no-flash ...`.", file=sys.stderr)


def _run_the_hidden_file() -> None:
    """Python imports only the first `sitecustomize`, and the environment may have one of its own."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Trigger(os.environ.get("TUNEDOPS_RUN_PATCHES", "").split()))
    _run_the_hidden_file()
