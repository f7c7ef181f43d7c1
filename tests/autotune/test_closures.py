"""A winner is kept for the constants with which it won, and a plan for its settings."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import torch_tunedops as tt
from tests.autotune import kernel
from tests.autotune.kernel import blocks, tuned
from torch_tunedops.autotune import tuned as tuning

HEURISTICS = {
    "lambda": "f = lambda args: args['n'] // {}",
    "nested lambda": "f = lambda args: (lambda: {})()",
    "closure": "f = (lambda c: lambda args: c)({})",
    "default": "C = {}\ndef f(args, c=C): return c",
    "keyword default": "f = lambda args, *, c={}: c",
    "global": "C = {}\nf = lambda args: C",
    "global of a helper": "C = {}\n@functools.cache\ndef g(): return C\nf = lambda args: g()",
    "dict": "C = dict(c=[{}])\nf = lambda args: C['c'][0]",
    "module": "m = types.ModuleType('m')\nm.c = {}\nf = lambda args: m.c",
    "attribute": "o = types.SimpleNamespace(o=types.SimpleNamespace(c={}))\nf = lambda args: o.o.c",
    "a helper's argument": "o = types.SimpleNamespace(c={})\ndef g(x): return x.c\nf = lambda args: g(o)",
    "partial": "f = functools.partial(lambda c, args: c, {})",
    "method": "class K:\n def m(self, args): return self.c\nk = K()\nk.c = {}\nf = k.m",
    "callable": "class K:\n def __call__(self, args): return self.c\nf = K()\nf.c = {}",
}


@pytest.mark.parametrize("text", HEURISTICS.values(), ids=HEURISTICS)
def test_a_heuristics_constant_is_part_of_the_fingerprint(text):
    def fingerprint(constant):
        scope = {"__name__": "program", "functools": functools, "types": types}
        exec(text.format(constant), scope)
        return tuned(triton.heuristics({"BUG": scope["f"]})(kernel.double))._definition.source_digest

    assert fingerprint(4) == fingerprint(4) != fingerprint(5)


def test_a_changed_constant_is_a_miss(device):
    def source(constant):
        x = torch.randn(40, device=device)
        with tt.trace() as calls:
            tuned(triton.heuristics({"BUG": lambda _: constant})(kernel.double))[blocks(40)](x, x.clone(), 40)
        return calls[0].source

    assert [source(4), source(4), source(5)] == ["search", "cache", "search"]


def test_threads_with_different_settings_keep_their_own_plans(device, cache, monkeypatch):
    tuner, x = tuned(kernel.double), torch.randn(40, device=device)

    def source(native):
        with tt.settings(cache_dir=cache, native=native), tt.trace() as calls:
            tuner[blocks(40)](x, x.clone(), 40)
        return calls[0].source

    with ThreadPoolExecutor(1) as pool:
        assert (source("race"), pool.submit(source, "always").result()) == ("search", "default")
        monkeypatch.delattr(tuning, "KernelTask")  # Only a call without a plan needs one.
        assert (source("race"), pool.submit(source, "always").result()) == ("cache", "default")
