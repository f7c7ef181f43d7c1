"""Compile, check and run a user's kernel on copies of a call's tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from torch_tunedops._compat.triton import interpreter_lock
from torch_tunedops.arch import detect
from torch_tunedops.autotune import agreement
from torch_tunedops.autotune.agreement import Outputs
from torch_tunedops.autotune.arguments import Copies, Region, tensors_in
from torch_tunedops.autotune.definition import Arguments, Definition
from torch_tunedops.autotune.space import Candidate
from torch_tunedops.runtime.resources import resources
from torch_tunedops.tuning import timing
from torch_tunedops.tuning.contract import NATIVE, Config, Resources, Unsupported, WrongAnswer
from torch_tunedops.tuning.progress import warn_once


class KernelTrial:
    """`candidates` are all that a search may ask for, in the order in which they vote."""

    def __init__(
        self, definition: Definition, device: torch.device, grid: Any, call: Arguments, candidates: Sequence[Candidate]
    ) -> None:
        self._definition, self._device, self._grid = definition, device, grid
        self._candidates = {candidate.name: candidate for candidate in candidates}
        self._interpreted = detect(device).is_interpreter
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._compiled: set[Config] = set()
        self._launcher = threading.Lock()
        self._copies = Copies(call)

        access, regions = definition.access, self._copies.regions
        dtypes = (tensor.dtype for tensor in tensors_in(list(call.values())))
        self._tolerance = agreement.shared_tolerance(dtypes, access.multiplies_matrices)
        # An output from `torch.empty` often holds the last right answer, which would hide a missing store.
        self._poisoned = [region for region in regions if region.names <= access.writes - access.reads]
        self._suspects = [region for region in regions if region.names & access.reads and region.names & access.writes]
        self._consumed: list[Region] = []
        self._expected: Outputs | None = None
        if definition.reference is not None:
            # A reference may count on what the caller filled an output with, where the kernel leaves it alone.
            self._poisoned = [r for r in self._poisoned if not all(_uniform(call[name]) for name in r.names)]
            self._expected = self._ask(definition.reference)
        if not self._interpreted:
            # Triton sets these up on first use, with no lock: each thread would do it, and drop the others' kernels.
            definition.jit.device_caches[triton.runtime.driver.active.get_current_device()]
            triton.runtime.cache.triton_key()

    def compile(self, config: Config) -> Resources | None:
        if self._interpreted:
            return None
        # A new thread is on device 0. A config's hook runs too, since it may set a descriptor's block shape.
        stream = contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with timing.on_device(self._device), stream:
            kernel = self._definition.launch(self._candidates[config], self._grid, self._copies.arguments(), True)
            if self._launcher.acquire(blocking=False):
                # Triton 3.6 builds a launcher in C for each signature. Built here, it overlaps the other compiles.
                triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        self._compiled.add(config)
        return resources(kernel)

    def check(self, config: Config) -> None:
        if self._expected is None:
            self._expected = self._vote()
        outputs = self._outputs(self._candidates[config])
        if name := agreement.difference(outputs, self._expected or {}, self._tolerance):
            judge = "the other configs'" if self._definition.reference is None else "the reference"
            raise WrongAnswer(f"{name} differs from {judge}")

    def runner(self, config: Config) -> Callable[[], object]:
        if config == NATIVE:
            raise Unsupported("PyTorch has no counterpart of a user's kernel")
        candidate, arguments = self._candidates[config], self._copies.arguments()
        self._copies.reset()
        # A kernel that reads what it wrote would drift, or count its way out of bounds.
        resets = [pair for region in self._consumed for pair in region.pairs()]
        # The host's clock times any device but a GPU.
        waits = self._device.type not in ("cuda", "cpu")

        def run() -> None:
            for twin, original in resets:
                twin.copy_(original)
            self._run(candidate, arguments)
            if waits:
                torch.get_device_module(self._device).synchronize()

        return run

    def _run(self, candidate: Candidate, arguments: dict[str, Any], then: Callable[[], None] | None = None) -> None:
        """Run between the hooks, in Triton's order. `then` sees the result before `post_hook` does."""
        definition, seen = self._definition, {**arguments, **candidate.keywords}
        if candidate.config.pre_hook is not None:
            candidate.config.pre_hook(seen)
        definition.prepare(seen)
        try:
            with interpreter_lock() if self._interpreted else contextlib.nullcontext():
                definition.run(candidate, self._grid, arguments)
            if then is not None:
                then()
        except Exception as error:
            if definition.post_hook is not None:
                definition.post_hook(seen, exception=error)
            raise
        if definition.post_hook is not None:
            definition.post_hook(seen, exception=None)

    def _fresh_arguments(self) -> dict[str, Any]:
        for region in self._copies.regions:
            if region in self._poisoned:
                region.memory.fill_(agreement.POISON)
            else:
                region.reset()
        return self._copies.arguments()

    def _outputs(self, candidate: Candidate) -> Outputs:
        """Run once from the call's own state. The result is only good until the next run."""
        arguments = self._fresh_arguments()
        outputs: Outputs = {}

        def collect() -> None:
            self._consumed += [r for r in self._suspects if r not in self._consumed and r.changed()]
            names = self._definition.access.writes if self._expected is None else self._expected
            hooked = self._definition.post_hook is not None  # Such a hook usually undoes the run.
            for name in names:
                outputs[name] = [tensor.clone() if hooked else tensor for tensor in tensors_in(arguments.get(name))]

        self._run(candidate, arguments, collect)
        return outputs

    def _vote(self) -> Outputs | None:
        def attempt(candidate: Candidate) -> Outputs | None:
            try:
                return self._outputs(candidate)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                return None  # It has no vote. Its own check reports the error.

        voters = [c for name, c in self._candidates.items() if self._interpreted or name in self._compiled]
        expected, outright = agreement.vote(voters, attempt, self._tolerance)
        if not outright:
            name = self._definition.name
            warn_once(
                (name, "split vote"),
                f"the configs of {name} give different results and none has a majority, so the earliest is taken as "
                "right. Pass reference= to say which outputs count, and what they should be.",
            )
        return expected

    def _ask(self, reference: Callable[[dict[str, Any]], Arguments]) -> Outputs:
        arguments = self._fresh_arguments()
        for tensor in tensors_in([arguments.get(name) for name in self._definition.reset_to_zero]):
            tensor.zero_()
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            answers = reference({**self._definition.defaults, **arguments})
        if not isinstance(answers, Mapping):
            raise TypeError(f"reference must return a dict from argument names to tensors, not {type(answers)}")
        expected = {}
        for name, answer in answers.items():
            if name not in arguments:
                raise ValueError(f"reference names {name!r}, but the call's arguments are {', '.join(arguments)}")
            outputs, tensors = list(tensors_in(arguments[name])), list(tensors_in(answer))
            shapes = [[tuple(tensor.shape) for tensor in group] for group in (tensors, outputs)]
            if not outputs or shapes[0] != shapes[1]:
                raise ValueError(f"reference gives {name!r} the shapes {shapes[0]}, and the call {shapes[1]}")
            expected[name] = [
                t.to(like.device, like.dtype, copy=True) for t, like in zip(tensors, outputs, strict=True)
            ]
        return expected


def _uniform(value: Any) -> bool:
    return all(bool((rows == rows[:1]).all()) for rows in map(agreement.as_bytes, tensors_in(value)))
