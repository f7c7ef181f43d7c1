"""What a benchmark's targets are judged with."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.results import Json


class Verdict(NamedTuple):
    target: str
    met: bool | None
    """None unless everything that the target names was measured."""
    found: str


Finding = tuple[bool | None, str]
Check = Callable[[list[Json]], Finding]
NOT_MEASURED: Finding = (None, "")
_OURS = ("ours", "default", "patched", "tuned")


def rows_named(results: Json, section: str, names: Iterable[str]) -> list[Json]:
    """Return the calls' rows, or none if one is absent: a target is never judged on part of its calls."""
    found = {row["name"]: row for row in results["sections"].get(section, {}).get("rows", ())}
    wanted = list(names)
    return [found[name] for name in wanted] if all(name in found for name in wanted) else []


def verdict(target: str, rows: list[Json], check: Check) -> Verdict:
    for row in rows:
        entries = row.get("contenders", {})
        if any("failure" in entry for entry in (row, *(entries.get(name, {}) for name in _OURS))):
            return Verdict(target, False, f"{row['name']} failed")
    return Verdict(target, *(check(rows) if rows else NOT_MEASURED))


def values(rows: Sequence[Json], name: str, field: str) -> list[float] | None:
    """Collect one figure of one contender from every row. None if a row lacks it."""
    found = [row.get("contenders", {}).get(name, {}).get(field) for row in rows]
    return None if not found or None in found else found


def at_least(name: str, least: float, field: str = "speedup", form: str = "{:.3f}x") -> Check:
    """Hold one figure of one contender to a bound, in every row."""

    def check(rows: list[Json]) -> Finding:
        if not (figures := values(rows, name, field)):
            return NOT_MEASURED
        worst, where = min(zip(figures, (row["name"] for row in rows), strict=True))
        return worst >= least, form.format(worst) + (f" ({where})" if len(rows) > 1 else "")

    return check


def mean_at_least(name: str, least: float) -> Check:
    def check(rows: list[Json]) -> Finding:
        if not (speedups := values(rows, name, "speedup")):
            return NOT_MEASURED
        mean = statistics.geometric_mean(speedups)
        return mean >= least, f"{mean:.3f}x"

    return check


def error_within_twice(baseline: str, floor: float = 1e-12) -> Check:
    """Compare the errors of our kernel and the default setting with the baseline's, or with `floor` if that is more."""

    def check(rows: list[Json]) -> Finding:
        if not values(rows, baseline, "error"):
            return NOT_MEASURED
        ratios = []
        for row in rows:
            errors = {name: e["error"]["relative_l2"] for name, e in row["contenders"].items() if "error" in e}
            ours = max(errors["ours"], errors.get("default", 0.0))
            ratios.append((ours / max(errors[baseline], floor) if ours < 1 else float("inf"), row["name"]))
        worst, where = max(ratios)
        return worst <= 2, f"{worst:.2f}x ({where})"

    return check
