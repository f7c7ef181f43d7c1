"""Compile, check and run a user's kernel on copies of a call's tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_tunedops._compat.triton import build_launcher, interpreter_lock, prepare_for_threads
from torch_tunedops.arch import detect
from torch_tunedops.autotune import agreement
from torch_tunedops.autotune.access import Access
from torch_tunedops.autotune.addresses import Addressed
from torch_tunedops.autotune.agreement import Outputs
from torch_tunedops.autotune.arguments import BEHIND, Copies, Region, tensors_in
from torch_tunedops.autotune.definition import Arguments, Definition
from torch_tunedops.autotune.probe import Draw, Probe, blank, has_numbers, uniform
from torch_tunedops.autotune.space import Candidate
from torch_tunedops.runtime.resources import resources
from torch_tunedops.tuning import timing
from torch_tunedops.tuning.contract import NATIVE, Config, Resources, Unsupported, WrongAnswer

_SPLIT = (
    "its configs give different results and none has a majority, so the earliest is taken as right. "
    "Pass reference= to say which outputs count, and what they should be."
)


class KernelTrial:
    """Checks each config on the call's data, and on a probe's.

    `candidates` are all that a search may ask for, in the order in which they vote. `doubt` is told why the right
    result is unsure, and whether other data might settle it.
    """

    def __init__(
        self,
        definition: Definition,
        access: Access,
        device: torch.device,
        grid: Any,
        call: Arguments,
        candidates: Sequence[Candidate],
        addressed: Addressed,
        doubt: Callable[[str, bool], None],
    ) -> None:
        self._access, self._doubt = access, doubt
        self._definition, self._device, self._grid = definition, device, grid
        self._candidates = {candidate.name: candidate for candidate in candidates}
        self._interpreted = detect(device).is_interpreter
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._compiled: set[Config] = set()
        self._launcher = threading.Lock()
        self._copies = Copies(call, addressed.tensors, addressed.tables, addressed.scalars)

        regions = self._copies.regions
        dtypes = (tensor.dtype for tensor in tensors_in([*call.values(), *addressed.tensors]))
        self._tolerance = agreement.shared_tolerance(dtypes, access.multiplies_matrices)
        # An output from `torch.empty` often holds the last right answer, which would hide a missing store.
        reads, writes = access.reads | {BEHIND}, access.writes | {BEHIND}
        self._poisoned = [region for region in regions if region.names <= writes - reads]
        self._suspects = [r for r in regions if r.names & reads and r.names & writes]
        self._consumed: list[Region] = []
        self._probe = Probe(self._copies, definition, access)
        self._expected: Outputs | None = None
        self._expected_of_probe: dict[Draw, Outputs] = {}
        self._probed = False
        self._shows_nothing = False
        if definition.reference is not None:
            # A reference may count on what the caller filled an output with, where the kernel leaves it alone.
            self._poisoned = [r for r in self._poisoned if not all(map(uniform, r.tensors))]
            self._expected = self._ask(definition.reference, None)
        if not self._interpreted:
            prepare_for_threads(definition.jit)

    def compile(self, config: Config) -> Resources | None:
        if self._interpreted:
            return None
        # A new thread is on device 0. A config's hook runs too, since it may set a descriptor's block shape.
        stream = contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with timing.on_device(self._device), stream:
            kernel = self._definition.launch(self._candidates[config], self._grid, self._copies.arguments(), True)
            if self._launcher.acquire(blocking=False):
                build_launcher(kernel)  # Built here, it overlaps the other compiles.
        self._compiled.add(config)
        return resources(kernel)

    def check(self, config: Config) -> None:
        if self._expected is None:
            self._expected, outright = self._vote(None)
            if not outright:
                self._doubt(_SPLIT, False)
        if not self._probed:
            self._ask_of_probe(Draw(wide=False))
            self._ask_of_probe(Draw(wide=True))
            self._probed, self._shows_nothing = True, self._is_inconclusive()
        try:
            for draw, expected in ((None, self._expected or {}), *self._expected_of_probe.items()):
                self._compare(self._candidates[config], expected, draw)
        finally:
            self._copies.reset()  # Configs are timed on the call's data.
        if self._shows_nothing:
            self._doubt("the data of its calls cannot tell a right config from a wrong one", True)

    def _compare(self, candidate: Candidate, expected: Outputs, draw: Draw | None) -> None:
        if name := agreement.difference(self._outputs(candidate, draw), expected, self._tolerance):
            judge = "the other configs'" if self._definition.reference is None else "the reference"
            raise WrongAnswer(f"{name} differs from {judge}{' on random inputs' if draw else ''}")

    def _ask_of_probe(self, draw: Draw) -> None:
        """Note the right result on a draw, unless its data are not such as the kernel is made for."""
        probe, reference = self._probe, self._definition.reference
        if not (self._expected and (probe.replaced or (probe.scalars and not draw.wide))):
            return
        try:
            expected, outright = self._vote(draw) if reference is None else (self._ask(reference, draw), True)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            expected, outright = None, True
        # With a split vote, one of the scalars may have turned on something like dropout.
        usable = (outright or not probe.scalars) and any(map(has_numbers, _tensors(expected or {})))
        if expected and usable and self._attainable(expected, draw):
            self._expected_of_probe[draw] = expected
            if not outright:
                self._doubt(_SPLIT, False)
        elif probe.scalars and not draw.wide:
            probe.scalars = {}
            self._ask_of_probe(draw)

    def _attainable(self, expected: Outputs, draw: Draw) -> bool:
        """Say whether any config gives `expected`.

        On wide data it must do so in spite of noise. If it cannot, rounding alone may set right configs apart.
        """
        noisy = Draw(draw.wide, self._tolerance / 8)
        results = (self._attempt(candidate, noisy) for candidate in self._voters())
        return any(x is not None and not agreement.difference(x, expected, self._tolerance) for x in results)

    def _is_inconclusive(self) -> bool:
        """Say whether an input is blank in every check, or the inputs seem to have no say in a result of zeros."""
        expected, probe = self._expected or {}, self._probe
        outputs = _tensors(expected)
        if not (outputs and probe.inputs):
            return False
        moved = any(agreement.difference(x, expected, self._tolerance) for x in self._expected_of_probe.values())
        unvaried = [region for region in probe.inputs if not (moved and region in probe.replaced)]
        # What the kernel also writes may well start out blank.
        if any(blank(x) for region in unvaried if region not in self._suspects for x in region.tensors):
            return True
        return not moved and not any(agreement.as_bytes(tensor).any() for tensor in outputs)

    def runner(self, config: Config) -> Callable[[], object]:
        if config == NATIVE:
            raise Unsupported("PyTorch has no counterpart of a user's kernel")
        candidate, arguments = self._candidates[config], self._copies.arguments()
        self._copies.reset()
        # A kernel that reads what it wrote would drift, or count its way out of bounds.
        resets = [pair for region in self._consumed for pair in (*region.pairs(), *region.patches)]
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

    def _fresh_arguments(self, draw: Draw | None) -> dict[str, Any]:
        for region in self._copies.regions:
            if region in self._poisoned:
                region.memory.fill_(agreement.POISON)
            else:
                region.reset()
        if draw:
            self._probe.fill(draw)
        return self._copies.arguments() | (self._probe.scalars if draw else {})

    def _outputs(self, candidate: Candidate, draw: Draw | None) -> Outputs:
        """Run once from the call's own state, or the probe's. The result is only good until the next run."""
        arguments = self._fresh_arguments(draw)
        outputs: Outputs = {}

        def collect() -> None:
            self._consumed += [r for r in self._suspects if not draw and r not in self._consumed and r.changed()]
            values = {**arguments, BEHIND: self._copies.behind}
            names = [*self._access.writes & arguments.keys(), BEHIND] if self._expected is None else self._expected
            hooked = self._definition.post_hook is not None  # Such a hook usually undoes the run.
            for name in names:
                outputs[name] = [tensor.clone() if hooked else tensor for tensor in tensors_in(values.get(name))]

        self._run(candidate, arguments, collect)
        return outputs

    def _attempt(self, candidate: Candidate, draw: Draw | None) -> Outputs | None:
        try:
            return self._outputs(candidate, draw)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None  # It has no vote. Its own check reports the error.

    def _voters(self) -> list[Candidate]:
        return [c for name, c in self._candidates.items() if self._interpreted or name in self._compiled]

    def _vote(self, draw: Draw | None) -> tuple[Outputs | None, bool]:
        return agreement.vote(self._voters(), lambda candidate: self._attempt(candidate, draw), self._tolerance)

    def _ask(self, reference: Callable[[dict[str, Any]], Arguments], draw: Draw | None) -> Outputs:
        arguments = self._fresh_arguments(draw)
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


def _tensors(outputs: Outputs) -> list[torch.Tensor]:
    return [tensor for group in outputs.values() for tensor in group]
