"""What the stub's `_flash_attn_with_lse` does where Python's op is no guide."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.export.cases import VARIANT, Case, calls, outcome, variant


class Watcher(TorchDispatchMode):
    """Notes ATen's ops, and the bytes of the largest tensor that any returned."""

    def __init__(self):
        super().__init__()
        self.ops, self.largest = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.add(op.name())
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


def of_variant(device):
    def run(x, **features):
        [(name, arguments)] = calls(Case(VARIANT, variant(x, x, x, **features)))
        return outcome(name, arguments, False, device)

    def watch(x, **features):
        with Watcher() as watcher:
            run(x, **features)
        return watcher

    x = torch.ones(1, 2, 9, 64, dtype=torch.float16, device=device)
    long = torch.empty(1, 4, 2**14, 8, device="meta")
    jumbled = torch.tensor([7, 2, 2**31 - 1, -(2**31), 4], dtype=torch.int32, device=device)
    return {
        "dropout": run(x, dropout_p=0.1),
        "jumbled": run(x, starts=(jumbled, jumbled.flip(0))),
        "causal ops": watch(x, right=0).ops,
        "largest": watch(long, softcap=1.0, mask=long.new_empty(2**14, dtype=torch.bool)).largest,
    }
