"""Two gloo ranks under `torchrun`, started once. The checks are in `distributed/`, and run in the interpreter."""

import re
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations.distributed.launch import torchrun
from tests.subprocesses import run

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

GROUPS = ("shared_cache", "dtensors", "ulysses")


def checks(*groups):
    sources = {group: (Path(__file__).parent / "distributed" / f"{group}.py").read_text() for group in groups}
    return [f"{group}.{name}" for group in groups for name in re.findall(r"^def (check_\w+)", sources[group], re.M)]


def assert_passed(ranks, check):
    for rank, outcomes in enumerate(ranks):
        assert outcomes[check] is None, f"rank {rank}: {outcomes[check]}"


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return torchrun(2, tmp_path_factory.mktemp("ranks"), *GROUPS, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


@pytest.mark.parametrize("check", checks(*GROUPS))
def test_two_ranks(two_ranks, check):
    assert_passed(two_ranks, check)


@pytest.mark.gpu
def test_one_gpu(tmp_path):
    ranks = torchrun(1, tmp_path, "one_gpu")
    for check in checks("one_gpu"):
        assert_passed(ranks, check)


def test_dtensor_and_the_flop_counter_may_be_imported_first():
    """The ranks import them second."""
    code = """
import torch, torch.distributed.tensor as dtensor, torch.utils.flop_counter as flop_counter, torch_tunedops
from torch_tunedops.library import dispatch_keys
assert dtensor.DTensor in dispatch_keys.subclass_rules
assert torch.ops.tuned._matmul_infer in flop_counter.flop_registry
"""
    run(sys.executable, "-c", code)
