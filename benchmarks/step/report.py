"""The step benchmark's tables."""

from __future__ import annotations

from collections.abc import Callable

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
    return " / ".join(f"{entry[key]:.1f}" for key in ("cold_start_s", "warm_start_s") if key in entry)


def _calls(rows: list[Json]) -> str:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"

    def attention(entry: Json) -> str:
        return listed(entry["attention_kernels"]) if "attention_kernels" in entry else "n/a"

    lines = [
        [row["name"], LABELS[name], listed(entry["our_calls"]), listed(entry["native_calls"]), attention(entry)]
        for row in rows
        for name, entry in row["contenders"].items()
        if name in SEARCHING and "our_calls" in entry
    ]
    return table(
        ["Calls in a step", "Contender", "On our kernels", "Passed to PyTorch's", "Attention's kernels"], lines
    )


def _steps(rows: list[Json]) -> str:
    parts = [
        table(["Case", "Model"], [[row["name"], row["model"]] for row in rows]),
        "Patched eager is compared with eager, and the compiled contenders with torch.compile.",
        _by_contender(rows, "A step, ms", "us", _time),
        _by_contender(rows, "Error against float32", "error", _error),
        _by_contender(rows, "Peak memory, MiB", "peak_bytes", _memory),
        _by_contender(rows, "First call, s: cold / warm", "cold_start_s", _start),
        _calls(rows),
    ]
    for row in rows:
        for name, entry in row["contenders"].items():
            if kernels := entry.get("kernels", [])[:_KERNELS_SHOWN]:
                lines = [[kernel[:80], str(count), f"{micros:.0f}"] for kernel, count, micros in kernels]
                parts.append(table([f"{row['name']}, {LABELS[name]}", "Launches", "µs"], lines))
    return "\n\n".join(parts)


_DETAILS = ("paired_speedups", "rewrites", "kernels")
REPORT = Report("A denoising step", {"step": ("Whole models", _steps)}, LABELS, _DETAILS)
