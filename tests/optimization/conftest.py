import types

import pytest
import torch

import torch_tunedops as tt
from torch_tunedops._compat import compiler
from torch_tunedops.compiler import backend
from torch_tunedops.optimization import graphs as graphs_module
from torch_tunedops.quantization import selection
from torch_tunedops.tuning.progress import forget_warnings


@pytest.fixture(autouse=True)
def fresh():
    """The ops have tests of their own, and are slow in the interpreter. So most tests here count calls of them."""
    graphs_module._living.clear()
    forget_warnings()
    with tt.settings(tune="off"), torch.no_grad():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Put a recorder in Inductor's place. Dynamo and our backend run as they are."""
    compiled = []

    class Recorder:
        def __init__(self, mode, options, **others):
            self.config = dict(options)

        def __call__(self, module, inputs):
            compiled.append(module)
            return module.forward

    monkeypatch.setattr(compiler, "inductor", Recorder)
    monkeypatch.setattr(backend, "codegen", types.SimpleNamespace(register=lambda _: None))
    monkeypatch.setattr(backend.prefetch, "start", lambda module: None)
    yield compiled
    torch.compiler.reset()


@pytest.fixture
def attention_only(graphs, monkeypatch):
    """Rewrite nothing else, which takes less time to compile and to interpret."""
    monkeypatch.setattr(backend, "_skipped", lambda names: frozenset(backend.REWRITES) - {"attention"})


@pytest.fixture
def any_width(monkeypatch):
    monkeypatch.setattr(selection, "NARROWEST", 1)
