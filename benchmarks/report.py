"""A results file as Markdown, which also reads well in a terminal."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.results import Json


@dataclass(frozen=True)
class Report:
    """One benchmark's wording.

    Attributes:
        sections: each section's title, and what turns its rows into tables.
        labels: the contenders' names in print.
        details: the fields that the docs do not show. A published file lacks them, so the tables must do without.
    """

    title: str
    sections: Mapping[str, tuple[str, Callable[[list[Json]], str]]]
    labels: Mapping[str, str]
    details: Collection[str]

    def heading(self, results: Json) -> str:
        return f"# {self.title} on {describe(results['environment'])}"

    def document(self, results: Json) -> str:
        sections = [self.section(name, body) for name, body in results["sections"].items()]
        return "\n\n".join([self.heading(results), *sections])

    def section(self, name: str, body: Json) -> str:
        title, render = self.sections[name]
        parts = [f"## {title}", f"Measured on {body['date']}: {body['method']}."]
        if rows := [row for row in body["rows"] if "failure" not in row]:
            parts.append(render(rows))
        return "\n\n".join([*parts, *(f"FAILED: {failure}" for failure in self.failures(body))])

    def failures(self, body: Json) -> Iterator[str]:
        if "failure" in body:
            yield body["failure"]
        for row in body["rows"]:
            if "failure" in row:
                yield f"{row['name']}: {row['failure']}"
            for name, entry in row.get("contenders", {}).items():
                if "failure" in entry:
                    yield f"{row['name']}, {self.labels.get(name, name)}: {entry['failure']}"


def describe(environment: Json) -> str:
    parts = [environment["gpu"], f"torch {environment['torch']}", f"Triton {environment['triton']}"]
    if version := environment["cudnn"]:
        parts.append(f"cuDNN {version // 10000}.{version // 100 % 100}")
    return ", ".join(parts) + " (a smoke run on miniatures: its times mean nothing)" * environment["smoke"]


def mean_speedup(rows: Sequence[Json], name: str) -> tuple[float, int] | None:
    """Return the geometric mean over the calls that a contender ran, and how many those are."""
    entries = [row.get("contenders", {}).get(name, {}) for row in rows]
    speedups = [entry["speedup"] for entry in entries if "speedup" in entry]
    return (statistics.geometric_mean(speedups), len(speedups)) if speedups else None


def mean_cell(rows: Sequence[Json], name: str) -> str:
    if (found := mean_speedup(rows, name)) is None:
        return "n/a"
    mean, count = found
    return f"{mean:.2f}x" + (f" ({count} of {len(rows)})" if count < len(rows) else "")


def error_cells(entry: Json, baseline: Json) -> list[str]:
    """Give the relative L2 error, its ratio to the baseline's, and the largest error of one element."""
    error, theirs = entry.get("error", {}), baseline.get("error", {}).get("relative_l2")
    return [
        f"{error['relative_l2']:.2e}" if error else "n/a",
        f"{error['relative_l2'] / theirs:.2f}x" if error and theirs else "n/a",
        f"{error['max_abs']:.2e}" if "max_abs" in error else "n/a",
    ]


def mebibytes(size: int | None) -> str:
    return "n/a" if size is None else f"{size / 2**20:.2f}"
