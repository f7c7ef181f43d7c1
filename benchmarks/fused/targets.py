"""The targets of the linear and the vector ops, judged from a results file."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.fused import cases
from benchmarks.fused.case import Case
from benchmarks.fused.contenders import is_pytorchs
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

MEMORY_SHARE = 0.1
"""Of the output's size. Statistics and partial sums fit; an intermediate does not."""

ERROR_FLOOR = 1e-6
"""Among fp32 results, the order of summation alone moves smaller errors by more than a factor of two."""


def judge(results: Json) -> list[Verdict]:
    def rows(section: str, calls: Sequence[Case]) -> list[Json]:
        return rows_named(results, section, (case.name for case in calls))

    plain, vector, memory = rows("plain", cases.plain()), rows("vector", cases.VECTOR), rows("memory", cases.MEMORY)
    gelu, geglu = rows("epilogues", cases.GELU), rows("epilogues", cases.GEGLU)
    # The one section that is judged on a sample, since it has so many calls. The target's text then says so.
    recorded, total = results["sections"].get("recorded", {}).get("rows", []), len(cases.recorded())
    sample = f" (a sample: {len(recorded)} of {total})" if 0 < len(recorded) < total else ""

    def of_both(name: str) -> list[tuple[str, list[Json], Check]]:
        return [
            ("linear with GELU at least 1.10x torch.compile", gelu, at_least(name, 1.10)),
            ("GEGLU at least 1.25x torch.compile", geglu, at_least(name, 1.25)),
            ("vector ops at 80% of the streaming rate or more", vector, at_least(name, 0.8, "share", "{:.1%}")),
            ("vector ops at least 1.6x torch.compile, geometric mean", vector, mean_at_least(name, 1.6)),
            ("no vector op below 0.97x torch.compile", vector, at_least(name, 0.97)),
            (f"memory beyond the output under {MEMORY_SHARE:.0%} of its size", memory, _memory(name)),
        ]

    ours = [("large plain linears at least 0.97x cuBLAS", plain, at_least("ours", 0.97)), *of_both("ours")]
    default = [
        ("no large plain linear below 0.98x cuBLAS", plain, at_least("default", 0.98)),
        (f"no other recorded linear below 0.98x{sample}", recorded, at_least("default", 0.98)),
        *of_both("default"),
    ]
    errors = {
        "Large plain linears": plain,
        f"Other recorded linears{sample}": recorded,
        "Epilogues": rows("epilogues", cases.EPILOGUES),
        "Vector ops": rows("vector", [*cases.VECTOR, *cases.OTHER_VECTOR]),
    }
    error = error_within_twice("eager", ERROR_FLOOR)
    return [
        *(verdict(f"Our kernel: {target}", found, _by_our_kernel(check)) for target, found, check in ours),
        *(verdict(f"Default setting: {target}", found, check) for target, found, check in default),
        *(verdict(f"{calls}: error at most twice eager's", found, error) for calls, found in errors.items()),
    ]


def _by_our_kernel(check: Check) -> Check:
    def checked(rows: list[Json]) -> Finding:
        for row in rows:
            kernels = row["contenders"]["ours"]["kernels"]
            if not kernels or any(map(is_pytorchs, kernels)):
                return False, f"PyTorch's kernel ran ({row['name']})"
        return check(rows)

    return checked


def _memory(name: str) -> Check:
    def check(rows: list[Json]) -> Finding:
        extra, output = values(rows, name, "extra_bytes"), values(rows, name, "output_bytes")
        if extra is None or output is None:
            return NOT_MEASURED
        worst, where = max((a / b, row["name"]) for a, b, row in zip(extra, output, rows, strict=True))
        return worst < MEMORY_SHARE, f"{worst:.2%}" + f" ({where})" * (worst > 0)

    return check
