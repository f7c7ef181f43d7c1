"""comfy_kitchen's rotations, through stand-ins with the same schemas."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.harness import applied, check, declined, rewritten, run_beside, tensors
from torch_tunedops.compiler import payoff, rewrite

pytestmark = pytest.mark.skipif(hasattr(torch.ops.comfy_kitchen, "apply_rope"), reason="the real ops are registered")
ONE = "apply_rope1(Tensor x, Tensor freqs_cis) -> Tensor"
TWO = "apply_rope(Tensor xq, Tensor xk, Tensor freqs_cis) -> (Tensor, Tensor)"


def product(x, matrices):
    columns = x.unflatten(-1, (-1, 2, 1)).double()
    return torch.empty_like(x).copy_((matrices.double() @ columns).flatten(-3))


@pytest.fixture
def library():
    with torch.library._scoped_library("comfy_kitchen", "FRAGMENT") as library:
        yield library


@pytest.fixture
def kitchen(library):
    library.define(ONE)
    library.define(TWO)
    library.impl("apply_rope1", product, "CompositeExplicitAutograd")
    library.impl("apply_rope", lambda q, k, m: (product(q, m), product(k, m)), "CompositeExplicitAutograd")
    return torch.ops.comfy_kitchen


@pytest.fixture
def args(device):
    """The key has fewer heads than the query, and the matrices are no rotations."""
    halves = tensors(device, (2, 5, 4, 16), (2, 5, 2, 16), (16,), (16,), dtype=torch.float16)
    return *halves, *tensors(device, (1, 1, 5, 8, 2, 2))


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(payoff, "LEAST_ELEMENTS", 0)


def normed(x, weight):
    return F.rms_norm(x.transpose(1, 2), (16,), weight, 1e-2).to(weight)


def test_one_input_with_matrices_of_a_lower_rank(kitchen, args, any_size_pays):
    def block(q, k, u, w, m):
        return kitchen.apply_rope1.default(freqs_cis=m[0, 0].half(), x=normed(q, u)) * 2

    check(block, args, ["rms_norm + rope"], force=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_query_and_a_key_leave_no_old_step(dynamic, kitchen, args, any_size_pays):
    def block(q, k, u, w, m):
        return kitchen.apply_rope(normed(q, u), normed(k, w), m)

    def backend(module, inputs):
        decisions.extend(rewrite(module, force=False))
        graphs.append([node.target for node in module.graph.nodes])
        return module.forward

    decisions, graphs = [], []
    torch.compiler.reset()
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=dynamic)
    assert run_beside(block, compiled, args) == ["rope", "rope"]
    assert [decision.reason for decision in decisions] == ["rms_norm + rope"]
    assert "apply_rope" not in str(graphs[0]) and "rms_norm" not in str(graphs[0])


def changed_after_its_norm(x, weight):
    y = normed(x, weight)
    x.neg_()
    return y


def changed_before_the_rotation(x, weight):
    y = normed(x, weight)
    y[..., 0] = 1
    return y


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        (lambda x, weight: x.transpose(1, 2), "without an RMSNorm"),
        (lambda x, weight: F.rms_norm(x.transpose(1, 2), (16,)), "without an RMSNorm"),
        (lambda x, weight: F.rms_norm(x * 2, (16,), weight).transpose(1, 2), "without an RMSNorm"),
        (changed_before_the_rotation, "without an RMSNorm"),
        (changed_after_its_norm, "changed in place"),
    ],
)
def test_the_query_stays_if_the_key_must(key, reason, kitchen, args, any_size_pays):
    def block(q, k, u, w, m):
        return kitchen.apply_rope(normed(q, u), key(k, w), m)

    assert reason in declined(check(block, args, [], force=False, skip=["rms_norm"]))


def test_it_needs_no_norm_when_forced(kitchen, args):
    check(lambda q, k, u, w, m: kitchen.apply_rope(q, k, m.transpose(1, 2)), args, ["rope"])


def test_one_matrix_for_a_row_stays(kitchen, args):
    check(lambda q, k, u, w, m: kitchen.apply_rope1(q, m[0, 0, 0, :1]), args, [])


def test_another_schema_stays(library, args):
    library.define(ONE.replace(")", ", bool halves=True)"))
    library.impl("apply_rope1", lambda x, m: -x, "CompositeExplicitAutograd")
    compiled, decisions = rewritten(lambda q, k, u, w, m: torch.ops.comfy_kitchen.apply_rope1(q, m.transpose(1, 2)))
    assert torch.equal(compiled(*args), -args[0]) and not applied(decisions)
