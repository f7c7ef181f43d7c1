"""The step benchmark's tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from benchmarks.report import Report
from benchmarks.results import Json
from benchmarks.step.cases import LABELS, SEARCHING
from torch_tunedops.cli.table import table

_KERNELS_SHOWN = 15


def _by_contender(rows: list[Json], title: str, field: str, cell: Callable[[Json], str]) -> str:
    def cells(row: Json) -> list[str]:
        entries = [row["contenders"].get(name, {}) for name in LABELS]
        return ["" if entry.get(field) is None else cell(entry) for entry in entries]

    return table([title, *LABELS.values()], [[row["name"], *cells(row)] for row in rows])


def _time(entry: Json) -> str:
    speedup = f"{entry['speedup']:.3f}x, " if "speedup" in entry else ""
    speedup += "in pairs, " * ("pairs" in entry)
    return f"{entry['us'] / 1e3:.2f} ({speedup}spread {entry['spread']:.1%})"


def _error(entry: Json) -> str:
    return f"{entry['error']:.2e}" + _ratio(entry, "error_ratio")


def _memory(entry: Json) -> str:
    return f"{entry['peak_bytes'] / 2**20:.0f}" + _ratio(entry, "memory_ratio")


def _ratio(entry: Json, field: str) -> str:
    return f" ({entry[field]:.2f}x)" if field in entry else ""


def _start(entry: Json) -> str:
    keys = ("cold_start_s", "warm_start_s", "resized_start_s")
    return " / ".join(f"{entry[key]:.1f}" for key in keys if key in entry)


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


def calls_table(rows: list[Json], labels: Mapping[str, str]) -> str:
    def attention(entry: Json) -> str:
        return listed(entry["attention_kernels"]) if "attention_kernels" in entry else "n/a"

    lines = [
        [row["name"], labels[name], listed(entry["our_calls"]), listed(entry["native_calls"]), attention(entry)]
        for row in rows
        for name, entry in row["contenders"].items()
        if name in labels and "our_calls" in entry
    ]
    return table(
        ["Calls in a step", "Contender", "On our kernels", "Passed to PyTorch's", "Attention's kernels"], lines
    )


def kernel_tables(rows: list[Json], labels: Mapping[str, str], shown: int) -> Iterator[str]:
    for row in rows:
        for name, entry in row["contenders"].items():
            if kernels := entry.get("kernels"):
                lines = [[kernel[:80], str(count), f"{micros:.0f}"] for kernel, count, micros in kernels[:shown]]
                lines.append(["All", str(sum(x[1] for x in kernels)), f"{sum(x[2] for x in kernels):.0f}"])
                yield table([f"{row['name']}, {labels[name]}", "Launches", "µs"], lines)


def _steps(rows: list[Json]) -> str:
    parts = [
        table(["Case", "Model"], [[row["name"], row["model"]] for row in rows]),
        "Patched eager is compared with eager, and the compiled contenders with torch.compile.",
        _by_contender(rows, "A step, ms", "us", _time),
        _by_contender(rows, "Error against float32", "error", _error),
        _by_contender(rows, "Peak memory, MiB", "peak_bytes", _memory),
        _by_contender(rows, "First call, s: cold / warm / new size", "cold_start_s", _start),
        calls_table(rows, {name: LABELS[name] for name in SEARCHING}),
        *kernel_tables(rows, LABELS, _KERNELS_SHOWN),
    ]
    return "\n\n".join(parts)


_DETAILS = ("paired_speedups", "rewrites", "kernels")
REPORT = Report("A denoising step", {"step": ("Whole models", _steps)}, LABELS, _DETAILS)
