"""Every implementation, on every shape and layout that it covers."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.oracle import Call, assert_right, holes, noise, random_call, same_bits
from torch_tunedops.ops.attention.op import FLASH_ATTN

FP16, BF16 = torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    ("q_len", "kv_len"),
    [(1, 1), (1, 129), (15, 17), (33, 31), (63, 65), (64, 64), (65, 127), (128, 128), (129, 257), (193, 255), (385, 2)],
)
def test_ragged_lengths(kernel, make, q_len, kv_len):
    kernel.check_each_schedule(make(q_len, kv_len).map(layouts.cut_from_wider))


@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(1, 7), (64, 64), (129, 129), (40, 300), (300, 40), (193, 257), (257, 128), (70, 1)]
)
def test_causal_is_anchored_top_left(kernel, make, q_len, kv_len):
    call = make(q_len, kv_len, causal=True)
    kernel.check_each_schedule(call)
    assert torch.equal(kernel.run(call)[..., 0, :], call.v[..., 0, :])


@pytest.mark.parametrize("causal", [False, True])
def test_every_config_of_the_short_list(kernel, causal):
    call = random_call(131, 161, causal=causal)
    for config in kernel.configs(call):
        assert_right(kernel.run(call, config), call, label=str(config))


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"),
    [
        *[(FP16, dim, dim) for dim in (8, 40, 80, 160)],
        *[(BF16, dim, dim) for dim in (72, 96, 256, 384, 512)],
        (FP16, 72, 32),
        (BF16, 64, 160),
        (FP16, 320, 64),
        (FP16, 64, 264),
    ],
    ids=str,
)
def test_head_dims_cut_from_a_buffer_of_nan(kernel, dtype, dim, v_dim):
    kernel.check(random_call(70, 270, lead=(1, 2), dtype=dtype, dim=dim, v_dim=v_dim).map(layouts.cut_from_wider))


@pytest.mark.parametrize(("dtype", "dim"), [(FP16, 80), (BF16, 256), (BF16, 512)], ids=str)
def test_other_head_dims_with_a_mask_and_causal(kernel, dtype, dim):
    kernel.check(random_call(200, 150, dtype=dtype, dim=dim, mask=holes(1, 150), causal=True))


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"), [(FP16, 1, 1), (FP16, 7, 7), (BF16, 33, 5), (BF16, 255, 129), (FP16, 301, 259)]
)
def test_odd_head_dims(portable, dtype, dim, v_dim):
    portable.check(random_call(40, 150, dtype=dtype, dim=dim, v_dim=v_dim).map(layouts.cut_from_wider))


@pytest.mark.parametrize("dim", [7, 64, 128, 384, 512])
def test_float32(portable, dim):
    portable.check(random_call(70, 270, dtype=torch.float32, dim=dim).map(layouts.cut_from_wider))
    if dim == 64:
        portable.check(random_call(70, 270, dtype=torch.float32, mask=holes(70, 270), causal=True, scale=-0.2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "dim"), [(BF16, 512), (BF16, 384), (BF16, 256), (torch.float32, 512), (torch.float32, 64)], ids=str
)
def test_a_vaes_long_single_head(dtype, dim):
    call = random_call(9000, 9000, lead=(2, 1), dtype=dtype, dim=dim)
    with tt.settings(native="never", tune="off"):
        assert_right(call.through(torch.ops.tuned.flash_attn), call)


@pytest.mark.parametrize("first", range(len(layouts.ALIGNED)), ids=list(layouts.ALIGNED))
def test_independent_strides(kernel, first):
    call = random_call(lead=(2, 2))
    ways = list(layouts.ALIGNED.values())
    stored = Call(*(ways[(first + i) % len(ways)](x) for i, x in enumerate(call[:3])))
    assert same_bits(kernel.check(stored), kernel.run(call))


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("layout", layouts.UNALIGNED)
def test_one_unaligned_operand(portable, layout, name):
    call = random_call(lead=(1, 2))
    portable.check(call._replace(**{name: layouts.UNALIGNED[layout](getattr(call, name))}))


def test_slices_of_one_packed_projection(kernel):
    kernel.check(Call(*noise(2, 50, 3, 2, 64).permute(2, 0, 3, 1, 4)))


@pytest.mark.parametrize("expanded", [False, True], ids=["size 1", "stride 0"])
@pytest.mark.parametrize(
    "leads",
    [((2, 2), (1, 2), (1, 2)), ((2, 2), (2, 1), (2, 1)), ((1, 1), (2, 2), (2, 2)), ((2, 1), (1, 1), (1, 2))],
    ids=str,
)
def test_broadcast_batch_and_heads(kernel, leads, expanded):
    call = Call(*(noise(*lead, 40, 64, seed=i) for i, lead in enumerate(leads)))
    kernel.check(call.map(lambda x: x.expand(2, 2, -1, -1)) if expanded else call)


@pytest.mark.parametrize("name", "qkv")
def test_one_row_repeated_by_a_stride_of_zero(kernel, name):
    call = random_call()
    x = getattr(call, name)
    kernel.check(call._replace(**{name: x[..., :1, :].expand_as(x)}))


@pytest.mark.parametrize(
    "leads",
    [((),) * 3, ((3,),) * 3, ((2, 2, 1),) * 3, ((2, 2), (2,), ()), ((), (2, 1), (2,)), ((2,), (), (2, 1, 1))],
    ids=str,
)
def test_ranks(kernel, leads):
    kernel.check(Call(*(noise(*lead, 40, 64, seed=i) for i, lead in enumerate(leads))))


def test_five_dims_that_cannot_be_viewed_as_four(portable):
    call = Call(noise(2, 3, 1, 40, 64), noise(2, 1, 1, 50, 64, seed=1), noise(1, 3, 1, 50, 64, seed=2))
    portable.check(call._replace(mask=holes(2, 1, 1, 1, 50)))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (1, 1), (3, 2), (6, 1)])
def test_grouped_heads(kernel, key_heads, value_heads):
    k, v = noise(1, key_heads, 50, 64, seed=1), noise(1, value_heads, 50, 64, seed=2)
    kernel.check(Call(noise(1, 6, 40, 64), k, v, gqa=True))


def test_grouped_heads_with_a_mask_for_each_query_head(kernel):
    k, v = noise(2, 2, 50, 64, seed=1), noise(2, 1, 50, 64, seed=2)
    kernel.check(Call(noise(2, 4, 40, 64), k, v, holes(2, 4, 1, 50), causal=True, gqa=True))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_the_output_is_dense_in_the_order_of_the_query(kernel, order):
    call = random_call(lead=(2, 2))
    assert kernel.check(call._replace(q=layouts.stored_as(*order)(call.q))).permute(order).is_contiguous()


def test_inputs_and_their_surroundings_are_untouched(kernel):
    call = random_call(70, 150, mask=holes(1, 150)).map(layouts.cut_from_wider)
    buffers = [call.q._base, call.k._base, call.v._base, call.mask]
    before = [x.clone() for x in buffers]
    kernel.check(call)
    assert all(map(same_bits, buffers, before))


def test_repeated_calls_agree_bit_for_bit(kernel, make, device):
    call = make(1000, 1500, lead=(2, 24)) if device == "cuda" else make(70, 150)
    call = call._replace(q=call.q * 4)
    first = kernel.run(call)
    assert all(same_bits(kernel.run(call), first) for _ in range(20 if device == "cuda" else 1))


@pytest.mark.gpu
def test_hopper_refuses_what_it_does_not_cover(hopper):
    call = random_call()
    config = hopper.configs(call)[0]
    others = [call._replace(k=store(call.k)) for store in layouts.UNALIGNED.values()]
    others += [call._replace(scale=0.0), call._replace(scale=-1.0)]
    for other in [*others, random_call(dim=7)]:
        assert not FLASH_ATTN.task(*other).accepts(config)
