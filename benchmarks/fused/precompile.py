"""Fill Inductor's cache on disk from several processes, so that a measuring run compiles nothing of PyTorch's."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import filelock
import torch

from benchmarks.fused import cases, contenders
from benchmarks.results import ROOT
from benchmarks.runner import Options, measure_row
from benchmarks.timing import take_turns_with_inductor

TIMEOUT_SECONDS = 600

Job = tuple[str, str]
"""The names of a case and a contender."""


def run(jobs: Sequence[Job], processes: int, options: Options) -> bool:
    """Say whether every compile succeeded."""
    # The slowest are dealt first, so that no process gets two of them while another has none.
    jobs = sorted(jobs, key=lambda job: job[1] != "max-autotune")
    shares = [jobs[start::processes] for start in range(min(processes, len(jobs)))]
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ}

    def succeeds(share: Sequence[Job]) -> bool:
        request = {"jobs": share, "device": options.device, "smoke": options.smoke, "lock": f"{folder}/lock"}
        command = [sys.executable, "-m", "benchmarks.fused.precompile", json.dumps(request)]
        try:
            return subprocess.run(command, env=env, cwd=ROOT, timeout=TIMEOUT_SECONDS).returncode == 0
        except subprocess.TimeoutExpired as error:
            print(error, file=sys.stderr)
            return False

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(processes) as pool:
        return all(list(pool.map(succeeds, shares)))


def _child(jobs: Sequence[Job], device: str, smoke: bool, lock: str) -> int:
    turn = filelock.FileLock(lock)
    take_turns_with_inductor(lambda: turn)
    known = {case.name: case for case in (*cases.EPILOGUES, *cases.VECTOR, *cases.OTHER_VECTOR)}

    def compile_one(name: str, contender: str) -> bool:
        def first_call() -> dict[str, Any]:
            case = known[name].miniature() if smoke else known[name]
            torch.compiler.reset()
            contenders.bind(contender, case.op, case.arguments(device), device).call()
            return {}

        return "failure" not in measure_row({"name": f"{name}: {contenders.LABELS[contender]}"}, first_call)

    return sum(not compile_one(*job) for job in jobs)


if __name__ == "__main__":
    raise SystemExit(_child(**json.loads(sys.argv[1])))
