"""The op with CUDA graphs, streams, threads and little memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right, holes, pytorch_sdpa, random_call, same_bits

pytestmark = pytest.mark.gpu
flash_attn = torch.ops.tuned.flash_attn


def overwrite(call, seed):
    for x, new in zip(call[:3], random_call(300, 400, lead=(2, 4), seed=seed)[:3], strict=True):
        x.copy_(new)


@pytest.mark.parametrize("masked", [False, True])
def test_a_replay_reads_the_inputs_anew(kernel, masked):
    call = random_call(300, 400, lead=(2, 4), mask=holes(2, 1, 1, 400) if masked else None)
    kernel.check(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel.run(call)
    for seed in (1, 2):
        overwrite(call, seed)
        if masked:
            call.mask.copy_(holes(2, 1, 1, 400, seed=seed))
        graph.replay()
        assert_right(out, call)


@pytest.mark.parametrize("native", ["race", "never"])
def test_a_first_call_during_capture_saves_nothing_and_a_later_one_tunes(cold, native):
    call, graph = random_call(300, 400, lead=(2, 4)), torch.cuda.CUDAGraph()
    call.through(pytorch_sdpa)  # cuDNN may not be able to start up during a capture, with or without us.
    with tt.settings(native=native), tt.trace() as calls:
        with torch.cuda.graph(graph):
            out = call.through(flash_attn)
        assert not list(cold.rglob("*.json"))
        assert_right(call.through(flash_attn), call)
    assert calls[0].source in ("table", "default")
    assert calls[1].source == "search"
    assert len(list(cold.rglob("*.json"))) == 1
    overwrite(call, 1)
    graph.replay()
    assert_right(out, call)


def test_reduce_overhead_from_a_cold_start(cold):
    torch.compiler.reset()
    function = torch.compile(lambda q, k, v: flash_attn(q * 2, k, v), mode="reduce-overhead", fullgraph=True)
    with tt.settings(native="never"), torch.no_grad():
        for seed in range(5):
            call = random_call(300, 400, lead=(2, 4), seed=seed)
            with tt.trace() as calls:
                out = function(*call[:3]).clone()
            assert_right(out, call._replace(q=call.q * 2))
    assert not calls, "the last call was not a replay"
    torch.compiler.reset()


def test_the_kernel_waits_for_the_current_stream(kernel):
    call = random_call(300, 400, lead=(2, 4))
    expected = kernel.check(call)
    late = torch.zeros_like(call.v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel.run(call)  # The stream's first allocation would wait for the device.
        torch.cuda._sleep(2 * 10**8)
        out = kernel.run(call._replace(v=late.copy_(call.v)))
    torch.cuda.synchronize()
    assert same_bits(out, expected)


def test_threads_on_their_own_streams_share_one_search(cold):
    calls = [random_call(300, 400, lead=(2, 4), seed=seed) for seed in range(4)]
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [call.through(flash_attn) for _ in range(20)]

    with tt.settings(native="never"), tt.trace() as records, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    assert [record.source for record in records].count("search") == 1
    for call, outs in zip(calls, results, strict=True):
        assert_right(outs[0], call)
        assert all(same_bits(out, outs[0]) for out in outs)


@pytest.mark.usefixtures("ours_only")
def test_a_warm_call_is_the_first_cuda_work_of_a_thread():
    """Such a thread has no current context."""
    call = random_call(300, 400, lead=(2, 4))
    expected = call.through(flash_attn)
    call.through(flash_attn)  # Leaves a free block, so that allocating needs no driver call either.
    with ThreadPoolExecutor(1) as pool:
        assert same_bits(pool.submit(call.through, flash_attn).result(), expected)


def test_a_search_keeps_no_memory(cold):
    call = random_call(1000, 1000, lead=(2, 8))
    gc.collect()
    before = torch.cuda.memory_allocated()
    with tt.trace() as calls:
        call.through(flash_attn)
    assert calls[0].source == "search"
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("native", ["race", "never"])
def test_room_for_only_the_output_and_32_mb(cold, native):
    small = random_call(4096, 512)
    call = small.map(lambda x: x.repeat(4, 32, 1, 1))
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + call.q.nbytes + 32 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with tt.settings(native=native):
            out = call.through(flash_attn)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_right(out[-1:, -1:], small)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_kernel_runs_on_the_device_of_its_tensors(kernel):
    kernel.check(random_call())
    kernel.check(random_call().map(lambda x: x.to("cuda:1")))
    assert torch.cuda.current_device() == 0
