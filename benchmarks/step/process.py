"""The parent's side of a worker."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.results import ROOT
from benchmarks.runner import Options
from benchmarks.step.cases import Case

_PTXAS = Path(torch.__file__).parent / "bin" / "ptxas"


class Process:
    """Runs one contender, with every cache in `folder`: empty for a cold start, and used again for a warm one."""

    def __init__(self, case: Case, name: str, options: Options, folder: Path, threads: int) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)
        request = {"case": dataclasses.asdict(case), "name": name, "device": options.device, "smoke": options.smoke}
        request["lock"] = str(folder.parent / "lock")
        env = os.environ | {
            "TUNEDOPS_CACHE_DIR": str(folder / "tunedops"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": str(threads),
        }
        if name == "max-autotune" and _PTXAS.exists():
            # Inductor's compile workers use this one. With another, the parent would compile every template again.
            env.setdefault("TRITON_PTXAS_PATH", str(_PTXAS))
        with (folder / "log").open("w") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.step.worker", json.dumps(request)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=env,
                cwd=ROOT,
                start_new_session=True,  # So that its compile workers end with it.
            )

    def ask(self, method: str, *args: Any, timeout: float = 120) -> Any:
        """Call a method of the worker's `Contender`. If that fails, the process is ended."""
        child = self._child
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *args]), file=child.stdin, flush=True)
        ready = select.select([child.stdout], [], [], timeout)[0]
        if ready and (line := child.stdout.readline()):
            return json.loads(line)
        self.close()
        what = "failed" if ready else f"took over {timeout:g} s"
        raise RuntimeError(f"{method} {what}: {(self.folder / 'log').read_text()[-3000:]}")

    def close(self) -> None:
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.communicate()
