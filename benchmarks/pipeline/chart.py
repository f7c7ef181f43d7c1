"""Draws the pipelines' times, with a panel for each."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.pipeline.cases import LABELS, OURS
from benchmarks.report import describe
from benchmarks.results import Json


def draw(results: Json, path: Path) -> None:
    rows = results["sections"]["pipelines"]["rows"]
    figure = Figure(figsize=(2.5 + 2.5 * len(rows), 2.8), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True, squeeze=False)[0], rows, strict=True):
        seconds = {name: x["us"] / 1e6 for name, x in row["contenders"].items() if "us" in x and "failure" not in x}
        colours = ["#d95f02" if name in OURS else "#9aa0a6" for name in seconds]
        axes.bar_label(axes.barh([LABELS[x] for x in seconds], seconds.values(), color=colours), fmt="%.2f", padding=2)
        axes.set(title=row["name"], xlabel="Seconds")
        axes.margins(x=0.2)
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"From embeddings to pixels on {describe(results['environment'])}", fontsize=9)
    with matplotlib.rc_context({"svg.hashsalt": "pipelines"}):  # So that the same results give the same file.
        figure.savefig(path, facecolor="white", metadata={"Date": None})
