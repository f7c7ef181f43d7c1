"""The attention benchmark's tables."""

from __future__ import annotations

from collections.abc import Callable

from benchmarks.attention.contenders import LABELS
from benchmarks.attention.precision import PRECISIONS
from benchmarks.report import Report, error_cells, mean_cell, mean_speedup, mebibytes
from benchmarks.results import Json
from torch_tunedops.cli.table import table

_SHARE = "Of the matmul rate"


def _kernel(entry: Json, *, options: bool = True) -> str:
    if entry.get("implementation") == "native":
        return "PyTorch's" + (f" ({entry['reason']})" if options and entry.get("reason") else "")
    config = entry.get("config", {}) if options else {}
    return " ".join([entry.get("implementation", ""), *(f"{name}={value}" for name, value in config.items())])


def _remark(name: str, entry: Json) -> str:
    """Say so where a contender's kernel is not what its name suggests."""
    kernel = entry.get("implementation", "")
    notes = ["PyTorch's"] * (kernel == "native")
    if name in PRECISIONS and name not in kernel:
        notes.insert(0, next((f"ran in {other}" for other in PRECISIONS if other in kernel), "stayed exact"))
    return f" ({', '.join(notes)})" if notes else ""


def _share(row: Json, entry: Json) -> str:
    return f"{entry['tflops'] / row['matmul_tflops']:.0%}" if "matmul_tflops" in row else "n/a"


def _with_rate(rows: list[Json], *tables: str) -> str:
    rate = rows[0].get("matmul_tflops")
    return "\n\n".join([*([f"The matmul rate is {rate:.0f} TFLOP/s."] if rate else []), *tables])


def _speed(rows: list[Json]) -> str:
    return _with_rate(rows, _speedups(rows), _details(rows))


def _speedups(rows: list[Json]) -> str:
    names = [name for name in LABELS if name != "sdpa" and mean_speedup(rows, name)]
    lines = []
    for row in rows:
        entries = row["contenders"]
        time = entries["sdpa"].get("us")
        line = [row["name"], ", ".join(map(str, row["shape"])), f"{time:.1f}" if time else "n/a"]
        for name in names:
            entry = entries.get(name, {})
            line.append(f"{entry['speedup']:.2f}x" + _remark(name, entry) if "speedup" in entry else "n/a")
        lines.append(line)
    if len(rows) > 1:
        lines.append(["Geometric mean", "", "", *(mean_cell(rows, name) for name in names)])
    return table(["Call", "B, H, Sq, Sk, D", "SDPA, µs", *(LABELS[name] for name in names)], lines)


def _details(rows: list[Json]) -> str:
    lines = [
        [
            row["name"],
            LABELS[name],
            f"{entry['us']:.1f}",
            f"{entry['spread']:.1%}",
            f"{entry['tflops']:.0f}",
            _share(row, entry),
            *error_cells(entry, row["contenders"].get("sdpa", {})),
            mebibytes(entry["extra_bytes"]),
            _kernel(entry),
        ]
        for row in rows
        for name, entry in row["contenders"].items()
        if "us" in entry
    ]
    errors = ["Relative L2 error", "Beside SDPA's", "Max error"]
    return table(["Call", "Contender", "µs", "Spread", "TFLOP/s", _SHARE, *errors, "Extra MiB", "Kernel"], lines)


def _mask(rows: list[Json]) -> str:
    costs = [
        f"{row['name']}: the mask costs {1 / speedup - 1:+.1%}."
        for row in rows
        if (speedup := row["contenders"]["ours"].get("speedup"))
    ]
    return _with_rate(rows, *costs, _details(rows))


def _precision(rows: list[Json]) -> str:
    def cosine(entry: Json) -> str:
        return f"{entry['error']['cosine']:.5f}" if "cosine" in entry.get("error", {}) else "n/a"

    def outcome(entry: Json) -> str:
        return f"{entry['us']:.1f}" if "us" in entry else entry.get("refused") or f"FAILED: {entry['failure']}"

    names = [name for name in LABELS if any(name in row["contenders"] for row in rows)]
    cosines = [[row["name"], *(cosine(row["contenders"].get(name, {})) for name in names)] for row in rows]
    parts = [_speed(rows), table(["Cosine similarity to float64", *(LABELS[name] for name in names)], cosines)]
    if lines := [[row["name"], x["name"], outcome(x), cosine(x)] for row in rows for x in row.get("candidates", ())]:
        parts.append(table(["Call", "Forced candidate", "µs", "Cosine similarity"], lines))
    return "\n\n".join(parts)


def _host(rows: list[Json]) -> str:
    lines = [
        [row["name"], LABELS.get(name, name), f"{e['us']:.1f}", f"{e['cost']:.2f}x", _kernel(e, options=False)]
        for row in rows
        for name, e in row["contenders"].items()
    ]
    return table(["Call", "Function", "Host µs", "Cost beside SDPA", "Kernel"], lines)


def _memory(rows: list[Json]) -> str:
    lines = [
        [
            ", ".join(map(str, row["shape"])),
            mebibytes(row["warm_bytes"]),
            mebibytes(row["search_bytes"]),
            row["source"],
        ]
        for row in rows
    ]
    return table(["B, H, Sq, Sk, D", "Warm, MiB", "First call, MiB", "First call's source"], lines)


def _search(rows: list[Json]) -> str:
    def cell(call: Json) -> str:
        return f"{call['seconds']:.2f} s ({call['source']})"

    lines = [
        [row["name"], row["kind"], cell(row["cold"]), cell(row["second_process"]), _kernel(row["cold"])] for row in rows
    ]
    return table(["Call, in order", "Key", "Cold process", "Second process", "Winner"], lines)


def _efforts(rows: list[Json]) -> str:
    lines = []
    for row in rows:
        quick, best = row["contenders"]["quick"], row["contenders"]["max"]
        times = [f"{quick['us']:.1f}", f"{best['us']:.1f}", f"{quick['us'] / best['us'] - 1:+.1%}"]
        lines.append([row["name"], *times, _kernel(quick), "the same" if row["same_winner"] else _kernel(best)])
    return table(["Call", "quick, µs", "max, µs", "Gap", "quick's winner", "max's winner"], lines)


def _kernels(entry: Json, *, options: bool = False) -> str:
    return ", ".join(_kernel(kernel, options=options) for kernel in entry["kernels"])


def _passes(rows: list[Json], error: str, *, options: bool = False) -> str:
    lines = [
        [
            row["name"],
            LABELS.get(name, name.capitalize()),
            f"{entry['us']:.1f}",
            f"{entry['speedup']:.3f}x" if "speedup" in entry else "n/a",
            f"{entry['spread']:.1%}",
            _share(row, entry),
            f"{entry['error']['relative_l2']:.2e}" if "error" in entry else "n/a",
            mebibytes(entry["extra_bytes"]),
            _kernels(entry, options=options),
        ]
        for row in rows
        for name, entry in row["contenders"].items()
        if "us" in entry
    ]
    header = ["Call", "Contender", "µs", "Speed", "Spread", _SHARE, error, "Extra MiB", "Kernels"]
    return _with_rate(rows, table(header, lines))


def _training(rows: list[Json]) -> str:
    return _passes(rows, "Error of the query's gradient")


def _flex(rows: list[Json]) -> str:
    return _passes(rows, "Error of the output, or the query's gradient", options=True)


def _blocks(rows: list[Json]) -> str:
    return _passes(rows, "Error of the output", options=True)


def _growth(rows: list[Json]) -> str:
    lines = [[", ".join(map(str, row["shape"])), mebibytes(row["peak_bytes"]), _kernels(row)] for row in rows]
    return table(["B, H, Sq, Sk, D", "Peak, MiB", "Kernels"], lines)


_SECTIONS: dict[str, tuple[str, Callable[[list[Json]], str]]] = {
    "headline": ("The headline set", _speed),
    "mask": ("Our kernel with a mask and without", _mask),
    "wild": ("Scores scaled by 60", _speed),
    "host": ("Host time of a warm call", _host),
    "memory": ("Memory beyond the output", _memory),
    "hunyuan": ("HunyuanVideo's masked call", _speed),
    "square": ("Masks that differ by query", _speed),
    "search": ("Search time", _search),
    "other": ("Other shapes", _speed),
    "unseen": ("Shapes that nothing was tuned on", _speed),
    "training": ("Forward and backward, and backward alone", _training),
    "growth": ("Memory of forward and backward", _growth),
    "kinds": ("Causal, wide heads and float32", _speed),
    "flex": ("Windows and packed sequences beside FlexAttention", _flex),
    "blocks": ("Block masks beside our dense kernel and FlexAttention", _blocks),
    "precision": ("8 bits, with their rounding pass", _precision),
    "packed": ("Packed sequences in 8 bits", _precision),
    "efforts": ("A quick search beside an exhaustive one", _efforts),
}
_DETAILS = ("samples_us", "least_us", "search_seconds", "max_abs", "config", "reason", "candidates")
REPORT = Report("Attention", _SECTIONS, LABELS, _DETAILS)
