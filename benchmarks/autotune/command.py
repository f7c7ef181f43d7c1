"""Tune three kernels with `max_autotune` and with `triton.autotune`, from empty caches, and time the winners."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import results
from benchmarks.autotune.cases import CASES
from benchmarks.results import Json
from torch_tunedops.cli.table import table


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autotune", description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--smoke", action="store_true", help="tiny sizes and spaces, to test the benchmark itself")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/<gpu>-autotune.json, unless --smoke")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.smoke:
        parser.error("there is no GPU, so only --smoke can run")

    environment = results.environment(device)
    path = arguments.output or (None if arguments.smoke else results.default_path(f"{environment['gpu']} autotune"))
    saved = results.resume(path, environment)
    rows: Json = {}
    for name, row in measure(list(dict.fromkeys(arguments.kernels)), device, arguments.smoke):
        rows[name] = row
        print(f"{name}: {json.dumps(row)}", file=sys.stderr, flush=True)
        section = saved["sections"].get("autotune", {})
        earlier = section["kernels"] if section.get("smoke") == arguments.smoke else {}
        saved["sections"]["autotune"] = {"smoke": arguments.smoke, "cpus": os.cpu_count(), "kernels": earlier | rows}
        if path is not None:
            results.save(saved, path)
    print(f"{environment['gpu']}, torch {environment['torch']}, Triton {environment['triton']}")
    print("A smoke run: these figures mean nothing.\n" if arguments.smoke else "")
    print(report(rows))
    return 0


def measure(names: list[str], device: str, smoke: bool) -> Iterator[tuple[str, Json]]:
    """All workers start up together, to save time. Then one at a time has the machine to itself."""
    with contextlib.ExitStack() as stack:
        workers = {
            (name, tuner): stack.enter_context(_worker(name, tuner, device, smoke))
            for name in names
            for tuner in ("triton", "ours")
        }
        for worker in workers.values():
            _reply(worker)
        for name in names:
            theirs = _ask(workers[name, "triton"], None)
            ours = _ask(workers[name, "ours"], theirs["winner"])
            times = ours.pop("race")
            ours["microseconds"], theirs["microseconds"] = times["ours"], times["triton"]
            yield name, {"ours": ours, "triton": theirs}


@contextlib.contextmanager
def _worker(name: str, tuner: str, device: str, smoke: bool) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **os.environ,
            "TRITON_CACHE_DIR": f"{folder}/triton",
            "TUNEDOPS_CACHE_DIR": f"{folder}/tunedops",
            "TUNEDOPS_TUNE": "quick",
            "TUNEDOPS_NATIVE": "race",
        }
        command = [
            sys.executable,
            "-m",
            "benchmarks.autotune.worker",
            name,
            tuner,
            device,
            "smoke" if smoke else "full",
        ]
        with subprocess.Popen(
            command, cwd=results.ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as worker:
            try:
                yield worker
            finally:
                worker.kill()


def _ask(worker: subprocess.Popen[str], message: Any) -> Any:
    print(json.dumps(message), file=worker.stdin, flush=True)
    return _reply(worker)


def _reply(worker: subprocess.Popen[str]) -> Any:
    assert worker.stdout is not None
    line = worker.stdout.readline()
    if not line:
        raise RuntimeError(f"{worker.args!r} ended with status {worker.wait()}; its error is above")
    return json.loads(line)


def report(rows: Json) -> str:
    lines, winners = [], []
    for name, row in rows.items():
        ours, theirs = row["ours"], row["triton"]
        share, slowdown = (ours[field] / theirs[field] for field in ("cold_seconds", "microseconds"))
        cold = [f"{ours['cold_seconds']:.1f}", f"{theirs['cold_seconds']:.1f}", f"{share:.2f}"]
        warm = [f"{ours['microseconds']:.1f}", f"{theirs['microseconds']:.1f}", f"{slowdown:.3f}"]
        gain = "-" if ours["gain"] is None else f"{ours['gain']:.2f}x"
        lines.append([ours["label"], str(ours["configs"]), *cold, *warm, gain, f"{ours['error']:.1e}"])
        winners += [f"{name}, {tuner}: {result['winner']}" for tuner, result in row.items()]
    header = ["Kernel", "Configs", "Cold, s", "Triton's", "Ratio", "Winner, us", "Triton's", "Ratio", "Gain", "Error"]
    return "\n\n".join([table(header, lines), "\n".join(winners)])
