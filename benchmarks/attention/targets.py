"""The project's targets, judged from a results file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from benchmarks.attention import cases, sparse_cases
from benchmarks.attention.cases import Case
from benchmarks.results import Json
from benchmarks.verdicts import (
    NOT_MEASURED,
    Check,
    Finding,
    Verdict,
    at_least,
    error_within_twice,
    mean_at_least,
    rows_named,
    values,
    verdict,
)

ALLOCATOR_SLACK = 2**20
"""Bytes by which a peak may exceed linear growth: lengths are padded to whole tiles."""


def judge(results: Json) -> list[Verdict]:
    def rows(section: str, calls: Sequence[Case]) -> list[Json]:
        return rows_named(results, section, (case.name for case in calls))

    def searches(kind: str) -> list[Json]:
        return rows("search", [case for case in cases.SEARCHES if cases.SEARCHES[case] == kind])

    headline, wild, other = rows("headline", cases.HEADLINE), rows("wild", cases.WILD), rows("other", cases.OTHER)
    memory, training = rows("memory", cases.MEMORY), rows("training", cases.TRAINING)
    growth, kinds = rows("growth", cases.GROWTH), rows("kinds", cases.KINDS)
    sparse, sparse_trained = rows("flex", sparse_cases.FORWARD), rows("flex", sparse_cases.TRAINED)
    unseen = rows("unseen", cases.UNSEEN)
    mean_speed, error = mean_at_least("ours", 1.25), error_within_twice("sdpa")
    checks: list[tuple[str, list[Json], Check]] = [
        ("Our kernel: at least 1.25x SDPA, geometric mean of the headline set", headline, mean_speed),
        ("Our kernel: no headline call below 1.05x", headline, at_least("ours", 1.05)),
        *(
            (f"Our kernel: at least 1.10x on {case.name}", rows("headline", [case]), at_least("ours", 1.10))
            for case in (cases.FLUX, cases.SD35, cases.WAN_SELF)
        ),
        ("Our kernel: Qwen-Image's mask costs at most 5%", rows("mask", [cases.QWEN]), _mask_cost),
        ("Our kernel: faster than SDPA on every unseen shape", unseen, _own_speed(math.nextafter(1, 2))),
        ("Default setting: no headline call below 0.98x", headline, at_least("default", 0.98)),
        ("Default setting: no other call below 0.98x", other, at_least("default", 0.98)),
        ("Scores x60: our kernel at least 0.95x", wild, at_least("ours", 0.95)),
        ("Scores x60: error at most twice SDPA's", wild, error),
        ("Headline calls: error at most twice SDPA's", headline, error),
        ("Other calls: error at most twice SDPA's", other, error),
        ("Unseen shapes: error at most twice SDPA's", unseen, error),
        ("Memory of a warm call grows no faster than the sequence", memory, _growth("warm_bytes")),
        ("Memory of a search grows no faster than the sequence", memory, _growth("search_bytes")),
        ("HunyuanVideo's call runs, with error at most twice SDPA's", rows("hunyuan", [cases.HUNYUAN]), error),
        ("A cold first search takes at most 20 s", searches(cases.FIRST_KEY), _search_time(20)),
        ("A further key on the same kernels takes at most 3 s", searches(cases.FURTHER_KEY), _search_time(3)),
        ("A further key on other kernels takes at most 3 s", searches(cases.OTHER_KERNELS), _search_time(3)),
        ("A second process finds the winners on disk", rows("search", list(cases.SEARCHES)), _from_disk),
        ("A warm call costs the host at most 1.5x SDPA's", rows("host", cases.HOST), _host_cost("never")),
        ("The same where PyTorch's kernel serves it", rows("host", cases.HOST), _host_cost("always")),
        ("A quick search comes within 3% of an exhaustive one", rows("efforts", cases.HEADLINE), _quick_gap),
        ("Our backward at least 0.90x cuDNN's", training, _own_speed(0.90, "our backward")),
        ("Default setting: forward and backward at least 1.02x SDPA", training, at_least("default", 1.02)),
        ("Training: error at most twice SDPA's", training, error),
        ("Other training calls: error at most twice SDPA's", rows("training", cases.OTHER_TRAINING), error),
        ("Memory of forward and backward grows no faster than the sequence", growth, _training_growth),
        ("Our kernel: at least 1.05x SDPA on the causal call", rows("kinds", [cases.CAUSAL]), _own_speed(1.05)),
        ("Our kernel: at least 1.5x SDPA on the VAE's bf16 call", rows("kinds", [cases.VAE]), _own_speed(1.5)),
        ("Causal, wide heads and float32: error at most twice SDPA's", kinds, error),
        *(
            (f"Our kernel: at least 1.10x FlexAttention on {case.name}", rows("flex", [case]), _own_speed(1.10))
            for case in sparse_cases.FORWARD
        ),
        ("Windows and packed sequences: error at most twice FlexAttention's", sparse, error_within_twice("flex")),
        ("The same for the query's gradient", sparse_trained, error_within_twice("flex")),
        *(
            (f"{name}: at least {least}x SDPA on Wan", rows("precision", [cases.WAN_SELF]), _rounded(name, least))
            for name, least in [("int8", 1.35), ("fp8", 1.55)]
        ),
    ]
    return [verdict(*check) for check in checks]


def _ran_on_ours(entry: Json) -> bool:
    """A call that our kernels do not take goes to PyTorch's, whatever the setting."""
    kernels = entry.get("kernels", [entry])
    return bool(kernels) and all(kernel.get("implementation", "native") != "native" for kernel in kernels)


def _own_speed(least: float, name: str = "ours") -> Check:
    def check(rows: list[Json]) -> Finding:
        for row in rows:
            entry = row["contenders"][name]
            if not _ran_on_ours(entry):
                return False, f"{row['name']} did not run on our kernels"
        return at_least(name, least)(rows)

    return check


def _rounded(precision: str, least: float) -> Check:
    """A search under `attention_precision` may choose an exact kernel, and under fp8 an int8 one."""

    def check(rows: list[Json]) -> Finding:
        (row,) = rows
        entry = row["contenders"][precision]
        if "failure" in entry:
            return False, f"{row['name']} failed"
        if precision in entry["implementation"]:
            return at_least(precision, least)(rows)
        forced = values(rows, f"forced {precision}", "speedup")
        return False, f"the search chose {entry['implementation']}" + (f"; forced, {forced[0]:.3f}x" if forced else "")

    return check


def _mask_cost(rows: list[Json]) -> Finding:
    entries = [rows[0]["contenders"][name] for name in ("ours", "unmasked")]
    if not all(map(_ran_on_ours, entries)):
        return False, "it did not run on our kernels"
    masked, unmasked = (entry["us"] for entry in entries)
    return masked <= 1.05 * unmasked, f"{masked / unmasked - 1:+.1%}"


def _training_growth(rows: list[Json]) -> Finding:
    return _growth("peak_bytes")(rows) if all(map(_ran_on_ours, rows)) else (False, "it did not run on our kernels")


def _growth(field: str) -> Check:
    def check(rows: list[Json]) -> Finding:
        unsearched = field == "search_bytes" and any(row["source"] != "search" for row in rows)
        if unsearched or any(row[field] is None for row in rows):
            return NOT_MEASURED
        linear = all(
            longer[field] <= shorter[field] * longer["shape"][3] / shorter["shape"][3] + ALLOCATOR_SLACK
            for shorter, longer in itertools.pairwise(rows)
        )
        return linear, ", ".join(f"{row[field] / 2**20:.2f}" for row in rows) + " MiB"

    return check


def _search_time(limit: float) -> Check:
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


def _host_cost(native: str) -> Check:
    def check(rows: list[Json]) -> Finding:
        worst, where = max(
            (entry["cost"], f"{row['name']}: {name}")
            for row in rows
            for name, entry in row["contenders"].items()
            if name.endswith(f"native={native}")
        )
        return worst <= 1.5, f"{worst:.2f}x ({where})"

    return check
