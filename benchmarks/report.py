"""A results file as Markdown, which also reads well in a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from benchmarks.results import Json
from benchmarks.verdicts import Verdict
from torch_tunedops.cli.table import table


@dataclass(frozen=True)
class Report:
    """One benchmark's wording.

    Attributes:
        sections: each section's title, and what turns its rows into tables.
        labels: the contenders' names in print.
    """

    title: str
    sections: Mapping[str, tuple[str, Callable[[list[Json]], str]]]
    labels: Mapping[str, str]
    judge: Callable[[Json], list[Verdict]]

    def heading(self, results: Json) -> str:
        return f"# {self.title} on {describe(results['environment'])}"

    def document(self, results: Json) -> str:
        sections = [self.section(name, body) for name, body in results["sections"].items()]
        return "\n\n".join([self.heading(results), *sections, self.verdicts(results)])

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

    def verdicts(self, results: Json) -> str:
        words = {True: "met", False: "MISSED", None: "not measured"}
        rows = [[verdict.target, words[verdict.met], verdict.found] for verdict in self.judge(results)]
        note = "Miniatures miss most of these, which is no fault.\n\n" * results["environment"]["smoke"]
        return f"## Targets\n\n{note}" + table(["Target", "Verdict", "Found (the worst, of several)"], rows)


def describe(environment: Json) -> str:
    parts = [environment["gpu"], f"torch {environment['torch']}", f"Triton {environment['triton']}"]
    if version := environment["cudnn"]:
        parts.append(f"cuDNN {version // 10000}.{version // 100 % 100}")
    return ", ".join(parts) + " (a smoke run on miniatures: its times mean nothing)" * environment["smoke"]


def mebibytes(size: int | None) -> str:
    return "n/a" if size is None else f"{size / 2**20:.2f}"
