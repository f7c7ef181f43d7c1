"""The parts of a run: which calls each one takes, and how it measures them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

from benchmarks.attention import (
    block_sparse,
    cases,
    efforts,
    flex,
    growth,
    host,
    masking,
    matmul,
    memory,
    packed,
    precision,
    search,
    sparse_cases,
    speed,
    training,
)
from benchmarks.attention.cases import Case
from benchmarks.results import Json
from benchmarks.runner import Options, Section, measure_row
from benchmarks.timing import Effort

NAMES = (
    "headline",
    "mask",
    "wild",
    "host",
    "memory",
    "hunyuan",
    "square",
    "search",
    "other",
    "unseen",
    "efforts",
    "training",
    "growth",
    "kinds",
    "flex",
    "blocks",
    "precision",
    "packed",
)

AnyCase = TypeVar("AnyCase", bound=Case)


def start(name: str, options: Options) -> Section:
    effort = options.effort
    brief = Effort(effort.rounds, effort.settle_ms / 2, effort.measure_ms / 4)
    match name:
        case "headline":
            return _speed(cases.HEADLINE, ("sdpa", "flash2", "ours", "default"), effort, options)
        case "mask":
            return _rated(str(effort), [cases.QWEN], functools.partial(masking.measure, effort=effort), options)
        case "wild":
            return _speed(cases.WILD, ("sdpa", "ours", "default"), effort, options)
        case "other":
            return _speed(cases.OTHER, ("sdpa", "ours", "default"), brief, options)
        case "unseen":
            return _speed(cases.UNSEEN, ("sdpa", "ours"), brief, options)
        case "efforts":
            shorter = Effort(effort.rounds, effort.settle_ms / 2, effort.measure_ms / 2)
            measure = functools.partial(efforts.measure, effort=shorter)
            return Section(f"each search's own winner, as the {shorter}", _rows(cases.HEADLINE, measure, options))
        case "training":
            measure = functools.partial(training.measure, effort=effort)
            calls = (*cases.TRAINING, *cases.OTHER_TRAINING, *cases.DROPOUT)
            return _rated(str(effort), calls, measure, options)
        case "growth":
            return Section(growth.METHOD, _rows(cases.GROWTH, growth.measure, options))
        case "kinds":
            return _speed(cases.KINDS, ("sdpa", "ours", "default"), effort, options)
        case "precision":
            measure = functools.partial(precision.measure, effort=effort)
            return _rated(f"{effort}. {precision.METHOD}", cases.PRECISION, measure, options)
        case "packed":
            in_turn = functools.partial(packed.measure, effort=effort)
            return _rated(f"{effort}. {packed.METHOD}", sparse_cases.ROUNDED, in_turn, options)
        case "flex":
            sparse = (*sparse_cases.FORWARD, *sparse_cases.TRAINED)
            return _rated(f"{effort}. {flex.METHOD}", sparse, functools.partial(flex.measure, effort=effort), options)
        case "blocks":
            measure = functools.partial(block_sparse.measure, effort=effort)
            return _rated(f"{effort}. {block_sparse.METHOD}", block_sparse.CASES, measure, options)
        case "square":
            return _speed(cases.SQUARE, ("sdpa", "ours", "default"), effort, options)
        case "hunyuan":
            return _speed([cases.HUNYUAN], ("sdpa", "ours"), Effort(effort.rounds, single_calls=True), options)
        case "host":
            rounds, burst = (1, 1) if options.smoke else (21, 50)
            method = f"median of {rounds} bursts of {burst} calls in random order, each from an idle GPU"
            measure = functools.partial(host.measure, rounds=rounds, burst=burst)
            return Section(method, _rows(cases.HOST, measure, options))
        case "memory":
            return Section(memory.METHOD, _rows(cases.MEMORY, memory.measure, options))
        case "search":
            return Section(search.METHOD, search.measure(options.device, options.smoke))
    raise ValueError(f"no section is named {name!r}")


def _speed(calls: Sequence[Case], names: Sequence[str], effort: Effort, options: Options) -> Section:
    return _rated(str(effort), calls, functools.partial(speed.measure, names=names, effort=effort), options)


def _rated(method: str, calls: Sequence[AnyCase], measure: Callable[[AnyCase, str], Json], options: Options) -> Section:
    """Each row holds its own run's matmul rate, since a file may gather sections from several runs."""

    def with_rate(case: AnyCase, device: str) -> Json:
        return measure(case, device) | {"matmul_tflops": matmul.tflops(device, options.effort, options.smoke)}

    return Section(f"{method}. {matmul.METHOD}", _rows(calls, with_rate, options))


def _rows(calls: Sequence[AnyCase], measure: Callable[[AnyCase, str], Json], options: Options) -> Iterator[Json]:
    for case in calls:
        if not options.keeps(case.name):
            continue
        if options.smoke:
            case = cast(AnyCase, case.miniature())
        dtype = str(case.dtype).removeprefix("torch.")
        row: Json = {"name": case.name, "shape": list(case.shape), "dtype": dtype, "mask": case.mask}
        yield measure_row(row, functools.partial(measure, case, options.device))
