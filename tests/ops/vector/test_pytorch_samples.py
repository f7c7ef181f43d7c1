"""PyTorch's own samples for the ops that it has too."""

import pytest
import torch

from tests.ops.vector.oracle import FP32, Call, check


def as_row_norm(op, x, shape, *parameters, eps=None):
    """Our norms are over the last dim, so several normalised dims become one."""
    flat = [p if p is None else p.flatten() for p in parameters]
    return Call(op, x.flatten(-len(shape)), *flat, **({} if eps is None else {"eps": eps}))


ADAPTERS = {
    "add": lambda x, other, **kwargs: Call("add", x, other, **kwargs),
    "nn.functional.layer_norm": lambda *args, **kwargs: as_row_norm("layer_norm", *args, **kwargs),
    "nn.functional.rms_norm": lambda *args, **kwargs: as_row_norm("rms_norm", *args, **kwargs),
    "nn.functional.group_norm": lambda *args, **kwargs: Call("group_norm", *args, **kwargs),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_samples(name, device):
    from torch.testing._internal.common_methods_invocations import op_db  # Takes seconds to import.

    info = next(info for info in op_db if info.name == name)
    samples = list(info.sample_inputs(device, FP32))
    assert samples
    # The interpreter takes a second for each of the many samples of group_norm.
    for sample in samples[:: 5 if device == "cpu" and "group" in name else 1]:
        call = ADAPTERS[name](sample.input, *sample.args, **sample.kwargs)
        if call.args[0].numel():
            check(call)
        else:
            torch.testing.assert_close(call.ours(), info.op(sample.input, *sample.args, **sample.kwargs))
