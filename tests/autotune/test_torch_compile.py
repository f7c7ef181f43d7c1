import runpy
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_tunedops as tt
from tests.autotune import kernel
from tests.autotune.kernel import blocks, tuned
from tests.subprocesses import ROOT

Pair = namedtuple("Pair", ["x", "out"])


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_the_example_runs_eagerly_and_compiled(capsys):
    runpy.run_path(str(ROOT / "examples" / "max_autotune_softmax.py"), run_name="__main__")
    eager, compiled, best, gain = capsys.readouterr().out.splitlines()
    assert eager.endswith("from the search") and compiled.endswith("from the cache")
    assert "ROWS" in best and gain.endswith("x")


def test_one_graph_tunes_each_length_and_mutates_once(device):
    tuner = tuned(kernel.increment)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def step(x):
        n = x.numel() - 1
        tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x[1:], n)
        return x * 2

    with tt.trace() as calls, torch._dynamo.config.patch(error_on_recompile=True):
        for n in (100, 300):
            x = torch.zeros(n + 1, device=device)
            assert step(x).tolist() == [0, *[2] * n]
            assert x.tolist() == [0, *[1] * n]
    assert [call.source for call in calls] == ["search", "search"]


def test_tuples_floats_none_and_dtypes_reach_the_kernel(device):
    tuner = tuned(kernel.scale)

    def scale(x, factor, bias):
        out = torch.empty_like(x)
        tuner[(4,)]((x, out), factor, 100, bias=bias, WIDE=tl.float64, SHAPE="flat")
        return out

    compiled = torch.compile(scale, fullgraph=True, backend="aot_eager")
    x, bias = torch.randn(100, device=device), torch.ones(1, device=device, requires_grad=True)
    torch.testing.assert_close(compiled(x, 3.0, None), 3 * x)
    torch.testing.assert_close(compiled(x, 0.5, bias), 0.5 * x + 1)


@pytest.mark.filterwarnings("error:Dynamo does not know")  # It must not trace the search.
def test_an_argument_that_no_graph_can_hold_breaks_it_with_advice(device):
    tuner = tuned(kernel.scale)

    def triple(x):
        tuner[blocks(100)](Pair(x, x), 3.0, 100, None)

    x = torch.ones(100, device=device)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="custom_op"):
        torch.compile(triple, fullgraph=True, backend="aot_eager")(x)
    torch.compile(triple, backend="aot_eager")(x)
    assert x.tolist() == [3] * 100


def test_a_custom_op_takes_any_launch_into_a_graph(device):
    tuner = tuned(kernel.increment_tiles, [{"BLOCK": 32}], num_warps=[1, 2])

    @torch.library.custom_op("max_autotune_test::increment", mutates_args=["x"])
    def increment(x: torch.Tensor) -> None:
        tuner[blocks(128)](TensorDescriptor.from_tensor(x, [32]), 128)

    x = torch.zeros(128, device=device)
    with tt.trace() as calls:
        torch.compile(lambda x: increment(x), fullgraph=True, backend="aot_eager")(x)
    assert x.tolist() == [1] * 128
    assert [call.source for call in calls] == ["search"]
