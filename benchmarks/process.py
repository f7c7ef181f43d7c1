"""The parent's side of a worker."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.results import ROOT, Json


class Process:
    """Runs the worker in `module`, with its log in `folder`, and every cache too unless `variables` says otherwise."""

    def __init__(self, module: str, request: Json, folder: Path, threads: int, variables: Mapping[str, str]) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        request = request | {"lock": str(folder.parent / "lock")}
        env = os.environ | {
            "TUNEDOPS_CACHE_DIR": str(folder / "tunedops"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
            **variables,
        }
        with (folder / "log").open("w") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", module, json.dumps(request)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=env,
                cwd=ROOT,
                start_new_session=True,  # So that its compile workers end with it.
            )

    def ask(self, method: str, *args: Any, timeout: float = 120) -> Any:
        """Call a method of the `Worker`. If that fails, the process is ended."""
        child = self._child
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *args]), file=child.stdin, flush=True)
        ready = select.select([child.stdout], [], [], timeout)[0]
        if ready and (line := child.stdout.readline()):
            return json.loads(line)
        self.close()
        what = "failed" if ready else f"took over {timeout:g} s"
        lines = (self.folder / "log").read_text().splitlines()[-50:]  # Some of PyTorch's messages fill pages.
        raise RuntimeError("\n".join([f"{method} {what}:", *(line[:300] for line in lines)]))

    def close(self) -> None:
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.communicate()


@dataclass(eq=False)
class Entrant:
    """A contender's process, and what has been measured of it."""

    name: str
    folder: Path
    figures: Json = field(default_factory=dict, init=False)
    process: Process = field(init=False)

    @property
    def failed(self) -> bool:
        return "failure" in self.figures

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """One contender's failure must not cost the others' figures."""
        try:
            yield
        except RuntimeError as error:
            self.figures["failure"] = str(error)
            print(f"  {self.folder.name}: {error}", file=sys.stderr, flush=True)
