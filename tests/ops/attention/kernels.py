"""Run one implementation, and prove that it was the one that ran."""

import contextlib

import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right
from torch_tunedops.ops.attention.op import FLASH_ATTN, dispatcher


@contextlib.contextmanager
def new_tensors_hold_nan():
    """Otherwise an unwritten output may hold the right answer, left there by the call before."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


class Kernel:
    def __init__(self, name):
        self.name = name

    def configs(self, call, exhaustive=False):
        """Fails for a call that the implementation does not take, so that no test is skipped in silence."""
        task = FLASH_ATTN.task(*call)
        configs = [config for config in task.candidates(exhaustive) if config.implementation == self.name]
        assert configs, f"the {self.name} kernel does not take {task.problem}"
        assert all(map(task.accepts, configs))
        return configs

    def run(self, call, config=None):
        config = config or self.configs(call)[0]
        with dispatcher.force(config), tt.trace() as calls, new_tensors_hold_nan():
            out = call.through(torch.ops.tuned.flash_attn)
        assert [(c.implementation, c.config, c.source) for c in calls] == [(self.name, config.as_dict(), "explicit")]
        return out

    def check(self, call):
        out = self.run(call)
        assert_right(out, call)
        return out

    def check_each_schedule(self, call):
        """The Hopper kernel's short list differs in control flow. The portable kernel's differs only in sizes."""
        for config in self.configs(call)[: None if self.name == "hopper" else 1]:
            assert_right(self.run(call, config), call, label=str(config))
