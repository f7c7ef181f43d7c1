"""Ranks share one cache through its files alone."""

import torch.distributed as dist

import torch_tunedops as tt
from tests.ops.samples import Sample, assert_near


def first_call(width):
    sample = Sample.of("rms_norm", input=(4, width))
    tensors, world = sample.tensors(), dist.group.WORLD
    collectives = world._get_sequence_number_for_group()
    with tt.settings(tune="quick", native="never"), tt.trace() as calls:
        assert_near(sample.ours(*tensors), sample.exact(*tensors), sample.dtype)
    assert world._get_sequence_number_for_group() == collectives
    return calls[0]


def gathered(call):
    calls = [None] * dist.get_world_size()
    dist.all_gather_object(calls, call)
    return calls


def check_one_search_and_one_winner():
    dist.barrier()
    first, second = gathered(first_call(24))
    assert sorted([first.source, second.source]) == ["cache", "search"]
    assert (first.implementation, first.config) == (second.implementation, second.config)


def check_one_rank_searches_while_the_other_waits_in_a_collective():
    alone, _ = gathered(first_call(40) if dist.get_rank() == 0 else None)
    _, later = gathered(first_call(40))
    assert (alone.source, later.source, later.config) == ("search", "cache", alone.config)
