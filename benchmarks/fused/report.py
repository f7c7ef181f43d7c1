"""The fused benchmark's tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from benchmarks.fused import cases, subtiling
from benchmarks.fused.contenders import LABELS, is_pytorchs
from benchmarks.report import Report, error_cells, mean_cell, mebibytes
from benchmarks.results import Json
from torch_tunedops.cli.table import table


def _whose(entry: Json) -> str:
    theirs = [is_pytorchs(kernel) for kernel in entry.get("kernels", ())]
    return "" if not any(theirs) else " (PyTorch's)" if all(theirs) else " (partly PyTorch's)"


def _kernels(entry: Json) -> str:
    if "same_as" in entry:
        twin: str = entry["same_as"]
        return f"as {LABELS.get(twin, twin).lower()}: timed once"
    described = []
    for kernel in entry["kernels"]:
        words = [f"{kernel['op']}:"] if len(entry["kernels"]) > 1 else []
        words += ["PyTorch's"] if is_pytorchs(kernel) else []
        words += [kernel["implementation"], *(f"{name}={value}" for name, value in kernel.get("config", {}).items())]
        described.append(" ".join(words) + (f" ({kernel['reason']})" if kernel.get("reason") else ""))
    return "; ".join(described)


def _shape(row: Json) -> list[str]:
    return [" x ".join(map(str, row["shape"])), row["dtype"]]


def _cell(entry: Json, field: str, form: str) -> str:
    return form.format(entry[field]) + _whose(entry) if field in entry else "n/a"


def _speedups(rows: Sequence[Json], baseline: str, label: str) -> str:
    names = [name for name in rows[0]["contenders"] if name != baseline]
    lines = [
        [
            row["name"],
            *_shape(row),
            _cell(row["contenders"][baseline], "us", "{:.1f}"),
            *(_cell(row["contenders"][name], "speedup", "{:.2f}x") for name in names),
        ]
        for row in rows
    ]
    if len(rows) > 1:
        lines.append(["Geometric mean", "", "", "", *(mean_cell(rows, name) for name in names)])
    return table(["Call", "Shape", "Dtype", f"{label}, µs", *(LABELS[name] for name in names)], lines)


def _details(rows: Sequence[Json]) -> str:
    lines = [
        [
            row["name"],
            LABELS.get(name, name),
            f"{entry['us']:.1f}",
            f"{entry['spread']:.1%}",
            *error_cells(entry, row["contenders"].get("eager", {})),
            _kernels(entry),
        ]
        for row in rows
        for name, entry in row["contenders"].items()
        if "us" in entry
    ]
    return table(
        ["Call", "Contender", "µs", "Spread", "Relative L2 error", "Beside eager's", "Max error", "Kernel"], lines
    )


def _speed(rows: list[Json], baseline: str, label: str) -> str:
    return f"{_speedups(rows, baseline, label)}\n\n{_details(rows)}"


def _vector(rows: list[Json]) -> str:
    names, large = list(rows[0]["contenders"]), {case.name for case in cases.VECTOR}
    groups = [row for row in rows if row["name"] in large], [row for row in rows if row["name"] not in large]
    shares = [
        [
            row["name"],
            f"{row['floor_us']:.1f}",
            *(_cell(row["contenders"][name], "share", "{:.0%}") for name in names),
        ]
        for row in rows
    ]
    parts = [
        *(_speedups(group, "compile", LABELS["compile"]) for group in groups if group),
        f"Shares of the streaming rate, which was {rows[0]['streaming_tb_per_s']:.2f} TB/s:",
        table(["Call", "Floor, µs", *(LABELS[name] for name in names)], shares),
        _details(rows),
    ]
    return "\n\n".join(parts)


def _memory(rows: list[Json]) -> str:
    lines = [
        [
            row["name"],
            mebibytes(row["contenders"]["ours"]["output_bytes"]),
            *(mebibytes(entry["extra_bytes"]) + _whose(entry) for entry in row["contenders"].values()),
        ]
        for row in rows
    ]
    return table(["Call", "Output, MiB", *(f"{LABELS[name]}, MiB" for name in rows[0]["contenders"])], lines)


def _subtiling(rows: list[Json]) -> str:
    def cell(entry: Json, whole: Json) -> str:
        if "us" not in entry:
            return ""
        gain = f" ({whole['us'] / entry['us']:.2f}x)" if "us" in whole and entry is not whole else ""
        return f"{entry['us']:.1f}{gain}"

    lines = []
    for row in rows:
        for name, config in row["starts"].items():
            entries = [row["contenders"][f"{name} {count}"] for count in subtiling.COUNTS]
            lines.append([row["name"], name, *(cell(entry, entries[0]) for entry in entries), config])
    header = ["Call", "Config", *(f"In {count}, µs" for count in subtiling.COUNTS), "As found"]
    refusals = [
        f"- {row['name']}, {name}: {entry['refused']}"
        for row in rows
        for name, entry in row["contenders"].items()
        if "refused" in entry
    ]
    empty = ["The empty cells:", "\n".join(refusals)] if refusals else []
    return "\n\n".join([table(header, lines), *empty, _details(rows)])


def _scaled(rows: list[Json]) -> str:
    groups = [[row for row in rows if row["dtype"] == dtype] for dtype in ("fp8", "int8")]
    names = "_scaled_mm", "_int_mm"
    tables = [_speedups(group, "eager", name) for group, name in zip(groups, names, strict=True) if group]
    return "\n\n".join([*tables, _details(rows)])


def _scaled_error(rows: list[Json]) -> str:
    def line(row: Json) -> list[str]:
        theirs, ours = row["contenders"]["torchao"], row["contenders"]["ours"]
        errors = [error_cells(theirs, theirs)[0], *error_cells(ours, theirs)[:2]]
        counts = [str(entry["not_finite"]) for entry in (theirs, ours)]
        return [row["name"], " x ".join(map(str, row["shape"])), *errors, *counts, _kernels(ours)]

    header = ["Data", "Shape", "torchao", "Ours", "Beside torchao's", "Not finite: torchao", "Ours", "Our kernels"]
    return table(header, [line(row) for row in rows])


def _host(rows: list[Json]) -> str:
    times = {row["name"]: row["contenders"]["compiled"]["us"] for row in rows}
    first, *_ = times.values()
    return table(
        ["Kernel", "µs", "Beside Inductor's"], [[x, f"{us:.1f}", f"{us / first:.2f}x"] for x, us in times.items()]
    )


_BESIDE_CUBLAS = functools.partial(_speed, baseline="eager", label="F.linear")
_SECTIONS: dict[str, tuple[str, Callable[[list[Json]], str]]] = {
    "plain": ("Large plain linears", _BESIDE_CUBLAS),
    "epilogues": ("Linears with epilogues", functools.partial(_speed, baseline="compile", label=LABELS["compile"])),
    "vector": ("Vector ops", _vector),
    "memory": ("Memory beyond the output", _memory),
    "subtiling": ("Epilogue subtiling", _subtiling),
    "training": ("Forward and backward", functools.partial(_speed, baseline="eager", label=LABELS["eager"])),
    "recorded": ("Other recorded linears", _BESIDE_CUBLAS),
    "scaled": ("Large 8-bit products", _scaled),
    "scaled-error": ("The error of 8-bit linears", _scaled_error),
    "host": ("Host time in a compiled graph", _host),
}
_DETAILS = ("samples_us", "max_abs", "config", "source", "reason", "floor_bytes")
REPORT = Report("Fused ops", _SECTIONS, LABELS, _DETAILS)
