"""The targets for a whole step, judged from a results file."""

from __future__ import annotations

from benchmarks.results import Json
from benchmarks.step import cases
from benchmarks.verdicts import NOT_MEASURED, Check, Finding, Verdict, at_least, rows_named, values, verdict

_SPEEDUPS = {cases.FLUX: 1.05, cases.SD35: 1.08, cases.WAN: 1.15, cases.SDXL: 1.03}


def judge(results: Json) -> list[Verdict]:
    def rows(name: str, *chosen: cases.Case) -> list[Json]:
        """Keep one contender, since another's failure says nothing of its targets."""
        found = rows_named(results, "step", (case.name for case in chosen))
        return [row | {"contenders": {name: row["contenders"].get(name, {})}} for row in found]

    targets = [
        *(
            (
                f'backend="tuned" on {case.name} at least {least:.2f}x torch.compile',
                rows("tuned", case),
                at_least("tuned", least),
            )
            for case, least in _SPEEDUPS.items()
        ),
        (
            'backend="tuned" with fp8 on Wan 1.3B at least 1.35x torch.compile',
            rows(cases.FP8, cases.WAN),
            _rounded(1.35),
        ),
        ("Patched eager at least 0.98x eager on every model", rows("patched", *cases.STEPS), at_least("patched", 0.98)),
        ("Patched eager at least 1.06x eager on Wan 1.3B", rows("patched", cases.WAN), at_least("patched", 1.06)),
    ]
    for name in ("patched", "tuned"):
        every = rows(name, *cases.STEPS)
        targets += [
            (f"{cases.LABELS[name]}: error at most twice PyTorch's", every, _at_most(name, "error_ratio", 2)),
            (f"{cases.LABELS[name]}: peak memory at most 5% higher", every, _at_most(name, "memory_ratio", 1.05)),
        ]
    return [verdict(*target) for target in targets]


def _rounded(least: float) -> Check:
    """The search may have kept every attention call exact."""

    def check(rows: list[Json]) -> Finding:
        (row,) = rows
        if not (entry := row["contenders"].get(cases.FP8)):
            return NOT_MEASURED
        if "failure" in entry:
            return False, f"{row['name']} failed"
        if not (kernels := [name for name in entry["attention_kernels"] if "int8" in name or "fp8" in name]):
            return False, "no 8-bit attention kernel ran"
        met, found = at_least(cases.FP8, least)(rows)
        return met, found and f"{found} ({', '.join(kernels)})"

    return check


def _at_most(name: str, field: str, most: float) -> Check:
    def check(rows: list[Json]) -> Finding:
        if not (figures := values(rows, name, field)):
            return NOT_MEASURED
        worst, where = max(zip(figures, (row["name"] for row in rows), strict=True))
        return all(figure <= most for figure in figures), f"{worst:.3f}x ({where})"

    return check
