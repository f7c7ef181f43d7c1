"""What the tests of other libraries' models all ask: were our kernels used, and is the answer as good as PyTorch's?"""

import importlib
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tunedops as tt
from torch_tunedops.cli.accuracy import error_between
from torch_tunedops.compiler import rewrite

WAYS = ("patched", "compiled")


def require(module):
    """Import a test dependency. Only a GPU machine, which may be unable to install it, skips for the lack of one."""
    return pytest.importorskip(module) if torch.cuda.is_available() else importlib.import_module(module)


def without_cudnn():
    """In PyTorch 2.11, cuDNN's backward reuses a plan for other strides, which spoils FLUX's gradients."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def only_our_kernels():
    """Trace the block. A call that would go to PyTorch raises."""
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        yield calls


def served(calls):
    """Count, for each op, the calls that one of our kernels ran."""
    return Counter(call.op for call in calls if call.implementation != "native")


def distance(actual, expected):
    assert actual.shape == expected.shape
    return error_between(actual, expected).relative_l2


def assert_as_accurate(ours, plain, exact):
    """`plain` is PyTorch's result in our dtype, and `exact` its result in float32."""
    assert ours.dtype == plain.dtype
    rounding = distance(plain, exact)
    assert 0 < rounding < 0.02, "PyTorch's own error makes the comparison meaningless"
    assert distance(ours, exact) <= 2 * rounding


@contextmanager
def through_our_ops(way, *modules, fullgraph=True, cpu_backend="eager"):
    """Enter one of `WAYS`. Compiling is in place, and for good.

    Inductor takes half a minute for a model on the CPU, so there the rewritten graph goes to `cpu_backend`.
    """
    if way == "patched":
        with tt.patch_sdpa():
            yield
        return

    def rewrite_and_compile(graph, example_inputs):
        rewrite(graph, force=True)
        return torch._dynamo.lookup_backend(cpu_backend)(graph, example_inputs)

    real = cpu_backend == "inductor" or torch.cuda.is_available()
    backend = dict(backend="tuned", options={"force_rewrites": True}) if real else dict(backend=rewrite_and_compile)
    torch.compiler.reset()
    for module in modules:
        module.compile(fullgraph=fullgraph, **backend)
    yield
