"""The pipeline benchmark's tables."""

from __future__ import annotations

from benchmarks.pipeline.cases import BASELINES, LABELS, OURS
from benchmarks.report import Report
from benchmarks.results import Json
from benchmarks.step.report import calls_table, kernel_tables
from torch_tunedops.cli.table import table

_KERNELS_SHOWN = 25


def _cell(value: float | None, form: str, unit: float = 1) -> str:
    return "n/a" if value is None else form.format(value / unit)


def _figures(row: Json) -> str:
    lines = [
        [
            LABELS[name],
            f"{entry['us'] / 1e6:.3f}",
            f"{entry['spread']:.1%}",
            *(_cell(entry["speedups"].get(baseline), "{:.2f}x") for baseline in BASELINES),
            _cell(entry["peak_bytes"], "{:.2f}", 2**30),
            _cell(entry.get("error"), "{:.2e}"),
            _cell(sum(x for key, x in entry.items() if key.endswith("start_s")) or None, "{:.0f}"),
            str(entry["late_graphs"]),
        ]
        for name, entry in row["contenders"].items()
        if "speedups" in entry
    ]
    header = [f"{row['name']}, {row['size']}", "Time, s", "Spread", *(f"Against {name}" for name in BASELINES)]
    return table([*header, "Peak, GiB", "Error against eager", "Warm-up, s", "Graphs after it"], lines)


def _tables(rows: list[Json]) -> str:
    ours = {name: LABELS[name] for name in OURS}
    return "\n\n".join([*map(_figures, rows), calls_table(rows, ours), *kernel_tables(rows, LABELS, _KERNELS_SHOWN)])


REPORT = Report(
    "Whole pipelines",
    {"pipelines": ("From embeddings to pixels", _tables), "vaes": ("Decoding alone", _tables)},
    LABELS,
    ("kernels", "growing_s"),
)
