"""How long first calls take in a new process: once with empty caches, and again with what that process left."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.attention.cases import SEARCHES, Case
from benchmarks.attention.contenders import CONTENDERS, traced
from benchmarks.results import ROOT, Json
from benchmarks.timing import synchronize

METHOD = "wall time of each key's first call at the default setting, from empty tuning and Triton caches"
TIMEOUT_SECONDS = 300


def measure(device: str, smoke: bool) -> Iterator[Json]:
    with tempfile.TemporaryDirectory() as folder:
        cold, again = _new_process(Path(folder), device, smoke), _new_process(Path(folder), device, smoke)
    for case, kind in SEARCHES.items():
        yield {"name": case.name, "kind": kind, "cold": cold[case.name], "second_process": again[case.name]}


def _new_process(folder: Path, device: str, smoke: bool) -> Json:
    output = folder / "first_calls.json"
    env = {name: value for name, value in os.environ.items() if not name.startswith("TUNEDOPS_")}
    env |= {"TUNEDOPS_CACHE_DIR": str(folder / "tunedops"), "TRITON_CACHE_DIR": str(folder / "triton")}
    command = [sys.executable, "-m", "benchmarks.attention.search", device, str(output), *(["--smoke"] * smoke)]
    subprocess.run(command, env=env, cwd=ROOT, check=True, timeout=TIMEOUT_SECONDS)
    return json.loads(output.read_text())


def _first_call(case: Case, device: str) -> Json:
    call, context = CONTENDERS["default"].bind(case.arguments(device))
    synchronize(device)
    started = time.perf_counter()
    with torch.no_grad(), context():
        record = traced(call)
    synchronize(device)
    return record | {"seconds": time.perf_counter() - started}


def _child() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("device")
    parser.add_argument("output", type=Path)
    parser.add_argument("--smoke", action="store_true")
    args = parser.parse_args()
    calls = {case.name: _first_call(case.miniature() if args.smoke else case, args.device) for case in SEARCHES}
    args.output.write_text(json.dumps(calls))


if __name__ == "__main__":
    _child()
