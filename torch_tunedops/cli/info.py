"""`tunedops info`: the GPUs, versions, table, cache and settings that a process here would use."""

from __future__ import annotations

import argparse
import platform
from collections import Counter
from collections.abc import Iterator

import torch

from torch_tunedops._compat import toolchain
from torch_tunedops._json import BadDocument
from torch_tunedops._settings import current
from torch_tunedops._version import __version__
from torch_tunedops.arch import Arch, detect, load
from torch_tunedops.cli import common
from torch_tunedops.cli.common import CommandError, counted
from torch_tunedops.cli.machine import Machine, devices
from torch_tunedops.tuning import calls, inventory

_Lines = Iterator[tuple[str, object]]


def register(commands: argparse._SubParsersAction) -> None:
    summary = "the GPU, versions, table, cache and settings"
    parser = commands.add_parser("info", help=f"show {summary}", description=f"Show {summary}.")
    common.add_cache_dir(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Trouble with the table or the cache is part of the report: that is when people ask for one."""
    for label, value in (*_versions(), *_gpus(), *_cache(), *_settings()):
        print(f"{label + ':':<16}{value}")
    return 0


def _versions() -> _Lines:
    yield "torch_tunedops", __version__
    yield "Python", platform.python_version()
    yield "torch", torch.__version__
    yield "Triton", toolchain.TRITON_VERSION or "none"
    if torch.version.hip:
        yield "ROCm", torch.version.hip
    elif torch.version.cuda:
        yield "CUDA", torch.version.cuda
    if fault := toolchain.TRITON_FAULT or next(filter(None, (detect(device).fault for device in devices())), None):
        yield "To install", fault


def _gpus() -> _Lines:
    for arch, count in Counter(detect(device) for device in devices()).items():
        if arch.is_interpreter:
            yield "GPU", "none in use: kernels run in Triton's interpreter"
        elif arch.name == "cpu":
            yield "GPU", "none found: every call goes to PyTorch"
        else:
            facts = f"{arch.name}, {arch.processors} processors, {arch.shared_memory // 1024} KiB of shared memory"
            yield "GPU", f"{count} x {arch.gpu} ({facts})"
            if arch.obstacle is not None:
                yield "Kernels", f"every call goes to PyTorch: {'see above' if arch.fault else arch.obstacle}"
        yield "Table", _table(arch)


def _table(arch: Arch) -> str:
    name = arch.donor or arch.name
    try:
        table = load(name)
    except (OSError, ValueError) as error:
        return f"unreadable ({error})"
    if table is None:
        return "none"
    origins = Counter(row.origin for rows in table.ops.values() for row in rows)
    rows = ", ".join(f"{count} {origin}" for origin, count in origins.items()) or "none"
    return f"{name}{'' if arch.donor is None else f', borrowed for {arch.name}'} (rows: {rows})"


def _cache() -> _Lines:
    yield "Cache", current().cache_dir or "none"
    try:
        found = inventory.scan(common.cache_root())
    except (OSError, CommandError) as error:
        yield "Entries", f"unreadable ({error})"
        return
    machine = Machine()
    usable = sum(not machine.differences(identity) for identity, _ in found.entries)
    others = len(found.entries) - usable
    yield "Entries", f"{usable} usable here, {others} for other GPUs, releases or code, {len(found.damaged)} damaged"


def _settings() -> _Lines:
    now = current()
    names = ("tune", "native", "attention_precision", "attention_tolerance")
    yield "Settings", " ".join(f"{name}={getattr(now, name)}" for name in names)
    if now.misses_file is not None:
        try:
            state = counted(len(calls.load(now.misses_file)), "call", "calls")
        except FileNotFoundError:
            state = "nothing recorded"
        except (OSError, BadDocument) as error:
            state = f"unreadable: {error}"
        yield "Misses", f"{now.misses_file} ({state})"
