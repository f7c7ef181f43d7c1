"""Make Python's import system find our modules under another package's names, and undo that."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_changing = threading.RLock()


@dataclass(frozen=True)
class Module:
    """What one module holds.

    Attributes:
        sources: our modules, of which it has the names in `__all__`.
        refused: functions that programs import without always calling them. A call raises.
        has_kernels: if not, a real package that is installed keeps its own module.
    """

    sources: Sequence[ModuleType] = ()
    refused: Sequence[str] = ()
    has_kernels: bool = True

    def names(self) -> dict[str, Any]:
        return {name: getattr(source, name) for source in self.sources for name in source.__all__}


class Distribution(metadata.Distribution):
    """What `importlib.metadata` finds."""

    def __init__(self, name: str, version: str, modules: Mapping[str, Module]) -> None:
        self.modules = modules
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: From torch_tunedops\n",
            "top_level.txt": "\n".join(module for module in modules if "." not in module),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class StandIn:
    """Finds and loads the modules of some distributions. It is first on `sys.meta_path` while any handle is open."""

    def __init__(self, *distributions: Distribution, on_change: Callable[[], None]) -> None:
        self._distributions, self._on_change = distributions, on_change
        self._owners = {name: owner for owner in distributions for name in owner.modules}
        self._handles: set[Patch] = set()
        self._aside: dict[str, ModuleType] = {}
        self._redirections = ExitStack()

    def open(self, handle: Patch) -> None:
        with _changing:
            self._handles.add(handle)
            if len(self._handles) == 1:
                self._swap()
                self._redirect()
                self._on_change()

    def close(self, handle: Patch) -> None:
        with _changing:
            was_last = self._handles == {handle}
            self._handles.discard(handle)
            if was_last:
                self._redirections.close()
                self._swap()
                self._aside = {}
                self._on_change()

    def _swap(self) -> None:
        """Change from the real packages to ours, or back."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._owners]
        arriving, self._aside = self._aside, {name: sys.modules.pop(name) for name in names}
        sys.modules.update(arriving)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        else:
            sys.meta_path.insert(0, self)

    def _redirect(self) -> None:
        """Code that has imported a real module keeps it, so its public functions become ours."""
        for name, owner in self._owners.items():
            real, module = self._aside.get(name), owner.modules[name]
            if real is None or not module.has_kernels:
                continue
            for attribute, ours in module.names().items():
                if not attribute.startswith("_") and attribute in vars(real):
                    self._redirections.callback(setattr, real, attribute, getattr(real, attribute))
                    setattr(real, attribute, ours)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        with _changing, ExitStack() as stack:
            if self._handles:
                self._swap()
                stack.callback(self._swap)
            yield

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        wanted = getattr(context, "name", None)
        return [x for x in self._distributions if wanted is None or wanted.lower().replace("-", "_") == x.name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == _PROBES_THE_EXTENSION:
            found = self._find_elsewhere(name, path)
            if found is not None and hasattr(found.loader, "exec_module"):
                found.loader = _Hiding(self, found.loader)  # type: ignore[assignment]
            return found
        if name not in self._owners:
            return None
        module, real = self._owners[name].modules[name], self._find_elsewhere(name, path)
        if real is not None and not module.has_kernels:
            return real
        origin = module.sources[0].__file__ if module.sources else __file__
        spec = ModuleSpec(name, self, origin=origin)  # type: ignore[arg-type]
        spec.has_location = True
        if any(other.startswith(f"{name}.") for other in self._owners):  # A real package's other modules stay in reach.
            spec.submodule_search_locations = list(getattr(real, "submodule_search_locations", None) or ())
        return spec

    def _find_elsewhere(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (x.find_spec(name, path) for x in later if hasattr(x, "find_spec"))), None)

    def invalidate_caches(self) -> None:
        """`importlib.metadata` expects this of a finder. Nothing is cached."""

    def create_module(self, spec: ModuleSpec) -> None:
        """Have Python create an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        name, owner = module.__name__, self._owners[module.__name__]
        contents = owner.modules[name]
        names = contents.names() | {function: _refusal(f"{name}.{function}") for function in contents.refused}
        vars(module).update(names, __version__=owner.version)
        for child, its_contents in owner.modules.items():
            if child.rpartition(".")[0] == name and its_contents.has_kernels:
                importlib.import_module(child)


_PROBES_THE_EXTENSION = "xformers.ops"
"""If it finds flash-attn, it takes the compiled extension out of it, and fails to import without one."""


class _Hiding:
    """Loads a module that must not see a stand-in."""

    def __init__(self, stand_in: StandIn, loader: Any) -> None:
        self._stand_in, self._loader = stand_in, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        with self._stand_in.hidden():
            self._loader.exec_module(module)


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"torch_tunedops does not support {name}")

    return refuse


class Patch:
    """Keeps the patch in place until `remove()`, or until the end of a `with` block."""

    def __init__(self, *stand_ins: StandIn) -> None:
        self._stand_ins = stand_ins
        for stand_in in stand_ins:
            stand_in.open(self)

    def remove(self) -> None:
        """Let go of the patch. It is undone once every handle has. Calling this again does nothing."""
        for stand_in in self._stand_ins:
            stand_in.close(self)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
