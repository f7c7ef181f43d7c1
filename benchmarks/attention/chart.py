"""The chart in docs/benchmarks.md: each contender's speed on the headline set, relative to SDPA."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.attention.contenders import LABELS
from benchmarks.report import describe, mean_speedup
from benchmarks.results import Json

COLORS = {"ours": "#0b62a4", "default": "#7fb8e0", "flash2": "#b9bec4"}
INK, MUTED = "#1f2328", "#59636e"
BAR = 0.27
NATIVE_HATCH = "/////"


def draw(results: Json, path: Path) -> None:
    rows = [row for row in results["sections"]["headline"]["rows"] if "contenders" in row]
    figure = Figure(figsize=(8.6, 1.9 + 0.52 * len(rows)), facecolor="white")
    figure.set_layout_engine("constrained", w_pad=0.15, h_pad=0.1)
    axes = figure.subplots()
    mean_position = len(rows) + 0.3
    for slot, name in enumerate(COLORS):
        offset = (slot - 1) * BAR
        for position, row in enumerate(rows):
            entry = row["contenders"].get(name, {})
            native = entry.get("implementation") == "native"
            _bar(axes, position + offset, name, entry.get("speedup"), native=native)
        if found := mean_speedup(rows, name):
            mean, count = found
            _bar(axes, mean_position + offset, name, mean, note=f" ({count} calls)" * (count < len(rows)))

    axes.axvline(1, color=INK, linewidth=1, zorder=2)
    axes.set_yticks([*range(len(rows)), mean_position], [*(row["name"] for row in rows), "Geometric mean"])
    axes.get_yticklabels()[-1].set_fontweight("bold")
    axes.set_ylim(mean_position + 0.6, -0.6)
    axes.set_xlim(0, 1.06 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed relative to PyTorch's SDPA (the line); longer is faster", color=MUTED)
    axes.tick_params(length=0, colors=INK)
    axes.grid(axis="x", color="#e6e8eb", zorder=0)
    axes.spines[:].set_visible(False)

    legend = [Patch(facecolor=color, label=LABELS[name]) for name, color in COLORS.items()]
    if any(row["contenders"].get("default", {}).get("implementation") == "native" for row in rows):
        label = "Default chose PyTorch's"
        legend.insert(2, Patch(facecolor=COLORS["default"], edgecolor="white", hatch=NATIVE_HATCH, label=label))
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    axes.set_title("Forward attention in diffusion models", loc="left", pad=22, fontweight="bold", color=INK)
    axes.text(0, 1.008, describe(results["environment"]), transform=axes.transAxes, va="bottom", size=9, color=MUTED)

    path.parent.mkdir(parents=True, exist_ok=True)
    # Without a fixed salt and no date, the same results would give a different file each time.
    with matplotlib.rc_context({"svg.hashsalt": "attention"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _bar(axes: Axes, y: float, name: str, speedup: float | None, *, native: bool = False, note: str = "") -> None:
    if speedup is not None:
        hatch = NATIVE_HATCH if native else None
        axes.barh(y, speedup, BAR, color=COLORS[name], edgecolor="white", linewidth=0.5, hatch=hatch, zorder=1.8)
    axes.annotate(
        "n/a" if speedup is None else f"{speedup:.2f}x{note}",
        (speedup or 0, y),
        xytext=(3, -0.5),
        textcoords="offset points",
        va="center",
        fontsize=8,
        color=INK if name == "ours" else MUTED,
        fontweight="bold" if name == "ours" else "normal",
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.3},
    )
