"""The project's targets, judged from a results file."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.attention import cases
from benchmarks.attention.cases import Case
from benchmarks.attention.speed import values
from benchmarks.results import Json

ALLOCATOR_SLACK = 2**20
"""Bytes by which a peak may exceed linear growth: lengths are padded to whole tiles."""


class Verdict(NamedTuple):
    target: str
    met: bool | None
    """None unless everything that the target names was measured."""
    found: str


Finding = tuple[bool | None, str]
NOT_MEASURED: Finding = (None, "")


def judge(results: Json) -> list[Verdict]:
    def rows(section: str, calls: Sequence[Case]) -> list[Json]:
        """Return the calls' rows, or none if one is absent: a target is never judged on part of its calls."""
        found = {row["name"]: row for row in results["sections"].get(section, {}).get("rows", ())}
        return [found[case.name] for case in calls] if all(case.name in found for case in calls) else []

    def searches(kind: str) -> list[Json]:
        return rows("search", [case for case in cases.SEARCHES if cases.SEARCHES[case] == kind])

    headline, wild, other = rows("headline", cases.HEADLINE), rows("wild", cases.WILD), rows("other", cases.OTHER)
    memory = rows("memory", cases.MEMORY)
    checks: list[tuple[str, list[Json], Callable[[list[Json]], Finding]]] = [
        ("Our kernel: at least 1.10x SDPA, geometric mean of the headline set", headline, _mean_speed),
        *(
            (f"Our kernel: at least 1.10x on {case.name}", rows("headline", [case]), _speed("ours", 1.10))
            for case in (cases.FLUX, cases.SD35, cases.WAN_SELF)
        ),
        ("Default setting: no headline call below 0.98x", headline, _speed("default", 0.98)),
        ("Default setting: no other call below 0.98x", other, _speed("default", 0.98)),
        ("Scores x60: our kernel at least 0.95x", wild, _speed("ours", 0.95)),
        ("Scores x60: error at most twice SDPA's", wild, _error),
        ("Headline calls: error at most twice SDPA's", headline, _error),
        ("Other calls: error at most twice SDPA's", other, _error),
        ("Memory of a warm call grows no faster than the sequence", memory, _growth("warm_bytes")),
        ("Memory of a search grows no faster than the sequence", memory, _growth("search_bytes")),
        ("HunyuanVideo's call runs, with error at most twice SDPA's", rows("hunyuan", [cases.HUNYUAN]), _error),
        ("A cold first search takes at most 20 s", searches(cases.FIRST_KEY), _search_time(20)),
        ("A further key on the same kernels takes at most 3 s", searches(cases.FURTHER_KEY), _search_time(3)),
        ("A further key on other kernels takes at most 3 s", searches(cases.OTHER_KERNELS), _search_time(3)),
        ("A second process finds the winners on disk", rows("search", list(cases.SEARCHES)), _from_disk),
        ("A warm call costs the host at most 1.5x SDPA's", rows("host", cases.HOST), _host_cost("never")),
        ("The same where PyTorch's kernel serves it", rows("host", cases.HOST), _host_cost("always")),
        ("A quick search comes within 3% of an exhaustive one", rows("efforts", cases.HEADLINE), _quick_gap),
    ]
    return [Verdict(target, *_apply(check, found)) for target, found, check in checks]


def _apply(check: Callable[[list[Json]], Finding], rows: list[Json]) -> Finding:
    for row in rows:
        entries = row.get("contenders", {})
        if any("failure" in entry for entry in (row, entries.get("ours", {}), entries.get("default", {}))):
            return False, f"{row['name']} failed"
    return check(rows) if rows else NOT_MEASURED


def _mean_speed(rows: list[Json]) -> Finding:
    if not (speedups := values(rows, "ours", "speedup")):
        return NOT_MEASURED
    mean = statistics.geometric_mean(speedups)
    return mean >= 1.10, f"{mean:.3f}x"


def _speed(name: str, least: float) -> Callable[[list[Json]], Finding]:
    def check(rows: list[Json]) -> Finding:
        if not (speedups := values(rows, name, "speedup")):
            return NOT_MEASURED
        worst, where = min(zip(speedups, (row["name"] for row in rows), strict=True))
        return worst >= least, f"{worst:.3f}x" + (f" ({where})" if len(rows) > 1 else "")

    return check


def _error(rows: list[Json]) -> Finding:
    if not values(rows, "sdpa", "error"):
        return NOT_MEASURED
    ratios = []
    for row in rows:
        errors = {name: entry["error"]["relative_l2"] for name, entry in row["contenders"].items() if "error" in entry}
        ours = max(errors["ours"], errors.get("default", 0.0))
        ratios.append((ours / max(errors["sdpa"], 1e-12) if ours < 1 else float("inf"), row["name"]))
    worst, where = max(ratios)
    return worst <= 2, f"{worst:.2f}x ({where})"


def _growth(field: str) -> Callable[[list[Json]], Finding]:
    def check(rows: list[Json]) -> Finding:
        searched = all(row["source"] == "search" for row in rows)
        if any(row[field] is None for row in rows) or (field == "search_bytes" and not searched):
            return NOT_MEASURED
        linear = all(
            longer[field] <= shorter[field] * longer["shape"][3] / shorter["shape"][3] + ALLOCATOR_SLACK
            for shorter, longer in itertools.pairwise(rows)
        )
        return linear, ", ".join(f"{row[field] / 2**20:.2f}" for row in rows) + " MiB"

    return check


def _search_time(limit: float) -> Callable[[list[Json]], Finding]:
    def check(rows: list[Json]) -> Finding:
        if any(row["cold"]["source"] != "search" for row in rows):
            return None, "no search ran"
        slowest = max(row["cold"]["seconds"] for row in rows)
        return slowest <= limit, f"{slowest:.1f} s"

    return check


def _from_disk(rows: list[Json]) -> Finding:
    hits = sum(row["second_process"]["source"] == "cache" for row in rows)
    return hits == len(rows), f"{hits} of {len(rows)} keys"


def _quick_gap(rows: list[Json]) -> Finding:
    worst, where = max((row["contenders"]["quick"]["us"] / row["contenders"]["max"]["us"], row["name"]) for row in rows)
    return worst <= 1.03, f"{worst - 1:+.1%} ({where})"


def _host_cost(native: str) -> Callable[[list[Json]], Finding]:
    def check(rows: list[Json]) -> Finding:
        worst, where = max(
            (entry["cost"], f"{row['name']}: {name}")
            for row in rows
            for name, entry in row["contenders"].items()
            if name.endswith(f"native={native}")
        )
        return worst <= 1.5, f"{worst:.2f}x ({where})"

    return check
