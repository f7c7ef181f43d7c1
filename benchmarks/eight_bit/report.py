"""The 8-bit benchmark's tables."""

from __future__ import annotations

from benchmarks.eight_bit.cases import BASELINES, WAYS
from benchmarks.report import Report
from benchmarks.results import Json
from benchmarks.step.report import calls_table, kernel_tables, listed
from torch_tunedops.cli.table import table

LABELS = {name: way.label for name, way in WAYS.items()}
_KERNELS_SHOWN = 25


def _cell(value: float | None, form: str, unit: float = 1) -> str:
    return "n/a" if value is None else form.format(value / unit)


def _figures(row: Json) -> str:
    lines = [
        [
            LABELS[name],
            f"{entry['us'] / 1e3:.1f}",
            f"{entry['spread']:.1%}",
            *(_cell(entry["speedups"].get(baseline), "{:.3f}x") for baseline in BASELINES),
            *(_cell(entry[field], "{:.2f}", 2**30) for field in ("peak_bytes", "weight_bytes")),
            _cell(entry.get("error"), "{:.2e}"),
            f"{entry['output_rms']:.2f}",
        ]
        for name, entry in row["contenders"].items()
        if "us" in entry
    ]
    header = [f"{row['name']}, {row['model']}", "A step, ms", "Spread", *(f"Against {name}" for name in BASELINES)]
    return table([*header, "Peak, GiB", "Weights, GiB", "Error against bf16", "Output's RMS"], lines)


def _steps(rows: list[Json]) -> str:
    entries = [(row["name"], name, entry) for row in rows for name, entry in row["contenders"].items()]
    tuned = {name: way.label for name, way in WAYS.items() if way.backend == "tuned"}
    rewrites = [
        [model, LABELS[name], listed(entry["rewrites"])]
        for model, name, entry in entries
        if name in tuned and "rewrites" in entry
    ]
    kept = {
        (model, WAYS[name].linears): ", ".join(entry["kept_linears"]) or "none"
        for model, name, entry in entries
        if WAYS[name].linears != "bf16" and "kept_linears" in entry
    }
    parts = [
        *map(_figures, rows),
        calls_table(rows, tuned),
        table(["Rewrites in the blocks' graphs", "Contender", "Applied"], rewrites),
        *(f"{model}, {linears}: linears not converted: {names}." for (model, linears), names in kept.items()),
        *(
            f"{model}, {LABELS[name]}: graphs that were compiled only at full depth: {entry['late_graphs']}."
            for model, name, entry in entries
            if entry.get("late_graphs")
        ),
        *kernel_tables(rows, LABELS, _KERNELS_SHOWN),
    ]
    return "\n\n".join(parts)


_DETAILS = ("kernels", "start_s", "growing_s")
REPORT = Report("A denoising step in 8 bits", {"eight_bit": ("Whole models at full depth", _steps)}, LABELS, _DETAILS)
