"""The parts of a run: which calls each one takes, and how it measures them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks.fused import cases, host, memory, scaled_error, scaled_product, speed, streaming, subtiling, training
from benchmarks.fused.case import Case
from benchmarks.fused.contenders import COMPILE_MODES
from benchmarks.fused.precompile import Job
from benchmarks.results import Json
from benchmarks.runner import Options, Section, measure_row
from benchmarks.timing import Effort
from torch_tunedops.runtime.layout import PRECISIONS, dtype_name

NAMES = (
    "plain",
    "epilogues",
    "vector",
    "memory",
    "subtiling",
    "training",
    "recorded",
    "scaled",
    "scaled-error",
    "host",
)


def start(name: str, options: Options, *, every: int, max_autotune: bool) -> Section:
    effort = options.effort
    # For ops that stay under the power limit, and for sections that have many calls or configs.
    short = Effort(effort.rounds, effort.settle_ms / 4, effort.measure_ms / 2)
    beside_cublas = functools.partial(speed.measure, names=("eager", "ours", "default"), baseline="eager")
    measure: Callable[..., Json]
    match name:
        case "plain":
            return Section(str(effort), _rows(cases.plain(), functools.partial(beside_cublas, effort=effort), options))
        case "recorded":
            calls = cases.recorded()
            sample = f"one in {every} of the {len(calls)} calls, sorted by model and size; " if every > 1 else ""
            measure = functools.partial(beside_cublas, effort=short)
            return Section(f"{sample}{short}", _rows(calls[::every], measure, options))
        case "epilogues":
            names = ("eager", *_compilers(max_autotune), "ours", "default")
            mode = f'; max-autotune is mode="{COMPILE_MODES["max-autotune"]}"' if max_autotune else ""
            measure = functools.partial(speed.measure, names=names, baseline="compile", effort=effort)
            return Section(f"{effort}{mode}", _rows(cases.EPILOGUES, measure, options))
        case "vector":
            measure = functools.partial(streaming.measure, effort=short, smoke=options.smoke)
            calls = [*cases.VECTOR, *cases.OTHER_VECTOR]
            return Section(f"{short}; {streaming.METHOD}", _rows(calls, measure, options))
        case "memory":
            return Section(memory.METHOD, _rows(cases.MEMORY, memory.measure, options))
        case "subtiling":
            rows = itertools.chain(_subtiling(False, short, options), _subtiling(True, short, options))
            return Section(f"the forward alone, as the {short}", rows)
        case "training":
            measure = functools.partial(training.measure, effort=short)
            return Section(f"{short}; the error is the input's gradient's", _rows(cases.TRAINING, measure, options))
        case "scaled":
            rows = itertools.chain(*(_scaled(precision, options) for precision in PRECISIONS))
            return Section(f"{effort}; {scaled_product.METHOD}", rows)
        case "scaled-error":
            return Section(scaled_error.METHOD, scaled_error.rows(options))
        case "host":
            return Section(host.METHOD, host.rows(options))
    raise ValueError(f"no section is named {name!r}")


def compiles(names: Sequence[str], options: Options, *, max_autotune: bool) -> list[Job]:
    """List what these sections ask of `torch.compile`."""
    jobs: list[Job] = []
    if "epilogues" in names:
        jobs += [(case.name, contender) for case in cases.EPILOGUES for contender in _compilers(max_autotune)]
    if "vector" in names:
        jobs += [(case.name, "compile") for case in (*cases.VECTOR, *cases.OTHER_VECTOR)]
    return [job for job in jobs if options.keeps(job[0])]


def _compilers(max_autotune: bool) -> list[str]:
    return list(COMPILE_MODES) if max_autotune else ["compile"]


def _subtiling(in_training: bool, effort: Effort, options: Options) -> Iterator[Json]:
    mode = "training" if in_training else "inference"
    calls = [replace(case, name=f"{case.name}, {mode}") for case in cases.SUBTILING]
    return _rows(calls, functools.partial(subtiling.measure, training=in_training, effort=effort), options)


def _scaled(precision: str, options: Options) -> Iterator[Json]:
    measure = functools.partial(scaled_product.measure, precision=precision, effort=options.effort)
    return _rows(scaled_product.calls(precision), measure, options)


def _rows(calls: Sequence[Case], measure: Callable[[Case, str], Json], options: Options) -> Iterator[Json]:
    for case in calls:
        if not options.keeps(case.name):
            continue
        if options.smoke:
            case = case.miniature()
        row = {"name": case.name, "op": case.op, "shape": list(case.sizes), "dtype": dtype_name(case.input.dtype)}
        yield measure_row(row, functools.partial(measure, case, options.device))
