"""An op that adds one, whose kernels are as fast, as wrong and as broken as a test says."""

import weakref

import torch

from torch_tunedops._trace import trace
from torch_tunedops.tuning.contract import NATIVE, Config, Unsupported, WrongAnswer, bucket
from torch_tunedops.tuning.dispatch import Dispatcher

A, B, C = (Config.of("kernel", block=block) for block in (1, 2, 3))


class FakeOp:
    def __init__(self):
        self.microseconds = {A: 100, B: 50, C: 70, NATIVE: 80}
        self.defaults = [A]
        self.fingerprint = "source"
        self.half_written = set()
        self.refinements = []
        self.resources = {}
        # What to do first in a step, by (step, config) or by step alone: an exception type to raise, or a function.
        self.hooks = {}
        self.steps = []
        self.tensors = []
        self.dispatcher = Dispatcher("fake", self.describe, self.native)

    def __call__(self, length=8):
        """Make a call, check its result and return its trace record."""
        x = torch.arange(length, dtype=torch.float32)
        with trace() as calls:
            result = self.dispatcher(x.shape, x)
        assert result.tolist() == list(range(1, length + 1))
        return calls[-1]

    def choice(self, length=8):
        call = self(length)
        return Config.of(call.implementation, **call.config), call.source

    def step(self, name, config=None):
        self.steps.append((name, config))
        hook = self.hooks.get((name, config), self.hooks.get(name))
        if isinstance(hook, type):
            error = hook(f"{name} went wrong")  # A local, so that the exception and this frame form a cycle.
            raise error
        if hook is not None:
            hook()

    def seen(self, name):
        return [config for step, config in self.steps if step == name]

    @property
    def searches(self):
        return len(self.seen("trial"))

    def describe(self, x):
        self.step("describe")
        if x.dim() != 1:
            raise IndexError("x must have one dimension")
        if x.dtype != torch.float32:
            raise Unsupported(f"no kernel for {x.dtype}")
        return FakeTask(self, len(x))

    def native(self, x):
        self.step("run", NATIVE)
        return x + 1

    def kernel(self, config, x):
        out = x + 1
        if config in self.half_written:
            out[len(x) // 2 :] = 0
        return out


class FakeTask:
    device = torch.device("cpu")

    def __init__(self, op, length):
        self.op, self.length = op, length

    def key(self):
        return {"length": bucket(self.length), "dtype": "float32", "causal": False}

    def fingerprint(self):
        return self.op.fingerprint

    def accepts(self, config):
        return config != NATIVE and config in self.op.microseconds

    def defaults(self):
        return self.op.defaults

    def candidates(self, exhaustive):
        self.op.step("candidates", exhaustive)
        return [c for c in self.op.microseconds if c != NATIVE and (exhaustive or c not in self.op.refinements)]

    def refinements(self):
        return self.op.refinements

    def trial(self):
        self.op.step("trial")
        return FakeTrial(self.op)

    def build(self, config):
        op = self.op
        op.step("build", config)

        def run(x):
            op.step("run", config)
            return op.kernel(config, x)

        return run


class FakeTrial:
    def __init__(self, op):
        self.op, self.x = op, torch.ones(8)
        op.tensors.append(weakref.ref(self.x))

    def compile(self, config):
        self.op.step("compile", config)
        return self.op.resources.get(config)

    def check(self, config):
        self.op.step("check", config)
        if not torch.equal(self.op.kernel(config, self.x), self.x + 1):
            raise WrongAnswer("half of the output is missing")

    def runner(self, config):
        def run():
            self.op.step("time", config)
            return self.op.microseconds[config] * 1e-6

        return run


class FakeStopwatch:
    """Takes a run's word for its time, so that tests neither wait nor depend on the machine's load."""

    def __init__(self, run, device):
        self.run = run

    def sample(self, settle, measure):
        return self.run()
