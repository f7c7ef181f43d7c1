"""Calls that the stub and the package must treat alike: good ones in many layouts, edges, and mistakes."""

import random
from typing import Any, NamedTuple

import torch

HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
FLOATS = (HALF, BFLOAT, FLOAT, DOUBLE)
E4M3, INT8 = torch.float8_e4m3fn, torch.int8
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
DRAWS = 60
VARIANT = "_flash_attn_with_lse"
EIGHT_BIT = ("_quantize", "_scaled_product")


class Case(NamedTuple):
    """`args` are all of the op's, by position. It is a public one, `VARIANT`, or one of `EIGHT_BIT`."""

    op: str
    args: tuple[Any, ...]
    autocast: bool = False


def variant(q, k, v, *, mask=None, slopes=None, sink=None, starts=(None, None), scale=None, **others):
    """Return all the arguments of `VARIANT`."""
    numbers = dict(bottom_right=True, left=-1, right=-1, softcap=0.0, dropout_p=0.0) | others
    return q, k, v, mask, slopes, sink, None, *starts, scale, *numbers.values(), 0, 0, False


class Draw(random.Random):
    def __init__(self, device):
        super().__init__(0)
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def shape(self, *ranks):
        return [self.choices([0, 1, 2, 3, 4], [1, 5, 8, 8, 8])[0] for _ in range(self.choice(ranks))]

    def maybe(self, value):
        return self.choice([None, value])

    def tensor(self, shape, dtype=None):
        """Its dims are in any order, and some have gaps or a stride of zero."""
        order = list(range(len(shape)))
        if self.random() < 0.7:
            self.shuffle(order)
        steps = [self.choices([1, 2, 0], [8, 1, 1])[0] for _ in shape]
        strides, size = [0] * len(shape), 1
        for dim in reversed(order):
            strides[dim] = size * steps[dim]
            size *= max(shape[dim] * steps[dim], 1)
        values = torch.randn(size, generator=self.generator)
        values = values > -0.5 if dtype == torch.bool else (values * 2).to(dtype or self.choice(FLOATS))
        return values.to(self.device).as_strided(shape, strides)

    def broadcasting(self, shape, dtype=None, keep=0):
        """A tensor that expands to `shape`, and shares its last `keep` dims."""
        loose, kept = shape[: len(shape) - keep], shape[len(shape) - keep :]
        loose = [self.choice([size, size, 1]) for size in loose[self.choice([0, self.randint(0, len(loose))]) :]]
        return self.tensor([*loose, *kept], dtype)

    def flash_attn(self):
        dtype, batch, gqa = self.choice(FLOATS), self.shape(0, 1, 2, 2, 2, 3), self.random() < 0.3
        (rows, keys), width = self.shape(2), self.choice([8, 8, 16])
        shared = [*batch[:-1], 2] if gqa and batch else batch
        batch = [*batch[:-1], 4] if gqa and batch else batch
        q, k = self.tensor([*batch, rows, 8], dtype), self.tensor([*shared, keys, 8], dtype)
        v = self.tensor([*shared, keys, width], dtype)
        mask = self.maybe(self.broadcasting([*batch, rows, keys], self.choice([torch.bool, dtype])))
        dropout, scale = self.choice([0.0] * 7 + [1.0]), self.choice([None, None, 0.3, 0.0, -0.3])
        return q, k, v, mask, dropout, self.random() < 0.4, scale, gqa and bool(batch)

    def block_sparse_attn(self):
        """In 16 bits the result would depend on how many rows PyTorch's kernel is given at a time."""
        dtype, size, (batch, heads) = self.choice([FLOAT, DOUBLE]), self.choice([64, 128]), self.shape(2)
        rows, keys = (self.choice([0, 3, 3, 70, 130]) for _ in range(2))
        q = self.tensor([batch, 2 * heads, rows, 8], dtype).clone()  # The stub's autocast writes out a broadcast dim.
        shared = [batch, self.choice([heads, 2 * heads]), keys]
        k, v = self.tensor([*shared, 8], dtype), self.tensor([*shared, self.choice([8, 16])], dtype)
        mask = [self.choice([batch, 1]), self.choice([2 * heads, 1]), -(-rows // size), -(-keys // size)]
        return q, k, v, self.tensor(mask, torch.bool), size, self.choice([None, 0.1, -0.1])

    def offsets(self, sequences, length):
        """In order, but some lie outside the tensor, and some tokens outside every sequence."""
        offsets = sorted(self.randint(-1, length + 1) for _ in range(sequences + 1))
        return torch.tensor(offsets, dtype=torch.int32, device=self.device)

    def variant(self):
        dtype, packed, (batch, shared, rows, keys) = self.choice(FLOATS), self.random() < 0.4, self.shape(4)
        sequences, heads, rows = batch, shared * self.choice([1, 2]), rows * self.choice([1, 5])
        batch, keys = 1 if packed else batch, self.choice([rows, keys, 5 * keys])
        q, k = self.tensor([batch, heads, rows, 8], dtype), self.tensor([batch, shared, keys, 8], dtype)
        v = self.tensor([batch, shared, keys, self.choice([8, 8, 16])], dtype)
        features = dict(
            mask=None if packed else self.broadcasting([batch, heads, rows, keys], self.choice([torch.bool, dtype])),
            slopes=self.tensor(self.choice([[heads], [sequences, heads]]), FLOAT).contiguous(),
            sink=self.tensor([heads], FLOAT).contiguous(),
            scale=self.choice([0.3, 0.0, -0.3]),
            bottom_right=False,
            left=self.choice([0, 1, 3, 2**63 - 1]),
            right=self.choice([0, 0, 0, 2, 2**63 - 1]),
            softcap=1.5,
        )
        share = self.choice([0.2, 0.6])
        starts = (self.offsets(sequences, rows), self.offsets(sequences, keys)) if packed else (None, None)
        return variant(q, k, v, starts=starts, **{name: x for name, x in features.items() if self.random() < share})

    def matmul(self):
        dtype, batch, (m, k, n) = self.choice(FLOATS), self.shape(0, 1, 2), self.shape(3)
        a, b = self.broadcasting([*batch, m, k], dtype, 2), self.broadcasting([*batch, k, n], dtype, 2)
        return tuple(self.tensor([k], dtype) if self.random() < 0.15 else x for x in (a, b))

    def linear(self):
        dtype, rows, (k, n) = self.choice(FLOATS), self.shape(0, 1, 2), self.shape(2)
        activation = self.choice([None, *ACTIVATIONS, "geglu", "swiglu"])
        width = 2 * n if activation in ("geglu", "swiglu") else n
        x, weight, bias = self.tensor([*rows, k], dtype), self.tensor([width, k], dtype), self.tensor([width], dtype)
        gate, residual = (self.maybe(self.broadcasting([*rows, n], self.choice([dtype, FLOAT]))) for _ in range(2))
        return x, weight, self.maybe(bias), activation, gate, residual

    def scaled_linear(self):
        x, weight, *rest = self.linear()
        scale = self.tensor(self.choice([[], [1], [len(weight)], [len(weight), 1]]))
        return x, self.tensor(weight.shape, self.choice([E4M3, INT8])), scale, *rest

    def _quantize(self):
        x, weight, bias, eps, scale, shift = self.layer_norm()
        norm = self.choice([None, "layer_norm", "rms_norm"])
        rest = (weight, bias, eps, scale, shift) if norm else (None, None, 0.0, None, None)
        return x, self.choice(["fp8", "int8"]), norm, *rest

    def _scaled_product(self):
        x, weight, weight_scale, bias, activation, gate, residual = self.scaled_linear()
        scale, dtype = self.tensor(self.choice([[], [*x.shape[:-1], 1]]), FLOAT), self.choice(FLOATS[:3])
        if len(weight) and activation in (None, *ACTIVATIONS) and self.random() < 0.3:
            dtype, gate, residual = E4M3, None, None
        factors = self.tensor(x.shape, weight.dtype), scale, weight, weight_scale.float()
        return *factors, bias, activation, gate, residual, str(dtype).removeprefix("torch."), self.random() < 0.5

    def elementwise(self, count):
        shape = self.shape(0, 1, 2, 3, 4, 4, 5)
        return [self.broadcasting(shape) for _ in range(count)]

    def add(self):
        return *self.elementwise(2), self.choice([1, 3, -0.5])

    def gated_residual(self):
        return self.elementwise(3)

    def gated_activation(self):
        return *self.elementwise(2), self.choice(ACTIVATIONS)

    def rms_norm(self):
        shape = self.shape(1, 2, 3, 4)
        return self.tensor(shape), self.maybe(self.tensor(shape[-1:])), 0.25

    def layer_norm(self):
        shape = self.shape(1, 2, 3, 4)
        affine = [self.maybe(self.tensor(shape[-1:])) for _ in range(2)]
        return self.tensor(shape), *affine, 0.25, *(self.maybe(self.broadcasting(shape)) for _ in range(2))

    def rope(self):
        *rows, half = self.shape(1, 2, 3, 4, 4)
        width, dtype = self.choice([half, 2 * half]), self.choice(FLOATS)
        tables = [self.broadcasting([*rows, width], dtype, 1) for _ in range(2)]
        return self.tensor([*rows, 2 * half]), *tables, self.random() < 0.5, self.maybe(self.tensor([2 * half])), 0.25

    def group_norm(self):
        (batch, per_group, *pixels), groups = self.shape(2, 3, 4, 4, 5), self.choice([1, 2, 3])
        affine = [self.maybe(self.tensor([groups * per_group])) for _ in range(2)]
        x = self.tensor([batch, groups * per_group, *pixels])
        return x, groups, *affine, 0.25, self.maybe(self.choice(ACTIVATIONS))


def good(ops, device):
    draw = Draw(device)
    cases = [Case(op, tuple(getattr(draw, op)()), number % 4 == 0) for op in ops for number in range(DRAWS)]
    ints, flags, x = draw.tensor([3, 3], torch.int64), draw.tensor([3, 3], torch.bool), draw.tensor([3, 3], HALF)
    heads, host = draw.tensor([1, 2, 3, 8], HALF), torch.tensor(0.5)
    unseen = torch.zeros(3, 3, dtype=torch.bool, device=device)
    return [
        *cases,
        Case("add", (ints, x, 2)),
        Case("add", (ints, ints, 2)),
        Case("add", (flags, flags, True)),
        Case("add", (host, x, 1)),
        Case("gated_residual", (x, x, host)),
        Case("linear", (x, x, None, None, host, host)),
        Case("linear", (x, x[0], None, "relu", None, None)),
        Case("flash_attn", (heads, heads, heads, unseen, 0.0, False, None, False)),
        Case("flash_attn", (heads[..., :0], heads[..., :0], heads, None, 0.0, False, 1.0, False)),
        Case("flash_attn", (heads[0], heads, heads.expand(2, -1, -1, -1), None, 0.0, False, None, False)),
    ]


def eight_bit(device):
    draw = Draw(device)
    drawn = [Case(op, getattr(draw, op)(), number % 4 == 0) for op in EIGHT_BIT for number in range(2 * DRAWS)]
    rows = torch.tensor([[0, 0, 0], [470, -6e4, 1]], dtype=HALF, device=device)
    return drawn + [Case("_quantize", (rows, name, None, None, None, 0.0, None, None)) for name in ("fp8", "int8")]


def variants(device):
    draw = Draw(device)
    drawn = [Case(VARIANT, draw.variant(), number % 4 == 0) for number in range(5 * DRAWS)]
    q, k, v = (draw.tensor([1, heads, 1100, 8], HALF).contiguous() for heads in (2, 1, 1))
    few, per_head = [x[:, :, :9] for x in (q, k, v)], torch.tensor([0.01, 0.5], device=device)
    unseen = torch.full((9, 9), -torch.inf, device=device).triu()
    starts = torch.tensor([2, 5, 5, 8], dtype=torch.int32, device=device)
    spoilt = [x.index_fill(2, torch.tensor([0, 1, 8], device=device), torch.nan) for x in few]
    edges = [
        # The stub takes these rows in several goes, of which some see no key.
        variant(q, k, v, left=30, right=5, slopes=per_head, mask=draw.tensor([1100, 1100], torch.bool)),
        variant(q, k[:, :, :100], v[:, :, :100], right=0, sink=per_head),
        variant(q, k[:, :, :100], v[:, :, :100], left=7, bottom_right=False),
        # A fused kernel takes these.
        variant(*few),
        variant(*few, right=0, sink=per_head),
        variant(q[:, :, :1], *few[1:], right=0),
        variant(*spoilt, starts=(starts, starts), right=0),
        # Rows with no key, and heads with no dim.
        variant(*few, mask=unseen),
        variant(*few, mask=unseen, sink=per_head.where(per_head > 0.1, -torch.inf)),
        variant(few[0][..., :0], few[1][..., :0], few[2]),
        variant(*few[:2], few[2][..., :0]),
    ]
    return drawn + [Case(VARIANT, args) for args in edges]


def mistakes(device):
    """Each call is a good one with one argument replaced."""

    def t(*shape, dtype=HALF):
        return torch.ones(shape, dtype=dtype, device=device)

    def elsewhere(*shape):
        return torch.ones(shape, dtype=HALF, device="meta" if device == "cpu" else "cpu")

    x, row, ints, heads = t(2, 4), t(4), t(2, 4, dtype=torch.int32), t(1, 4, 3, 8)
    vector, term = [t(3), t(1, 4), ints[0], elsewhere(4)], [t(3), t(2, 2, 4), ints, elsewhere(2, 4)]
    wrong_heads = [t(8), t(3, 8), heads.float(), t(1, 3, 3, 8), t(1, 0, 3, 8), elsewhere(1, 4, 3, 8)]
    starts, per_head = t(3, dtype=torch.int32), t(4, dtype=FLOAT)
    wrong_starts = [starts.long(), starts[:0], starts[None], t(6, dtype=torch.int32)[::2]]
    wrong_per_head = [
        row,
        per_head[0],
        per_head[:3],
        t(3, 4, dtype=FLOAT),
        t(8, dtype=FLOAT)[::2],
        elsewhere(4).float(),
    ]
    bytes_, one = t(4, 4, dtype=E4M3), t(dtype=FLOAT)
    wrong_weights, wrong_scales = [t(4, 4), bytes_[0], bytes_[:, :3]], [t(3), t(1, 4), ints[0], bytes_[0], elsewhere(4)]
    wrong = {
        ("flash_attn", heads, heads, heads, None, 0.0, False, None, True): {
            0: wrong_heads[:2],
            1: [*wrong_heads, t(1, 4, 3, 4)],
            2: [*wrong_heads, t(1, 4, 5, 8)],
            3: [t(3, 2), t(2, 4, 3, 3), t(3, 3, dtype=BFLOAT), elsewhere(3, 3)],
            4: [-0.1, 1.5, torch.nan],
        },
        ("flash_attn", heads, heads, heads, None, 0.0, False, None, False): {1: [t(1, 2, 3, 8)], 2: [t(1, 2, 3, 8)]},
        ("block_sparse_attn", heads, heads, heads, t(1, 4, 1, 1).bool(), 64, None): {
            0: [heads[0], heads.int()],
            1: [*wrong_heads, t(2, 4, 3, 8)],
            3: [t(1, 4, 1, 1), *(x.bool() for x in (t(4, 1, 1), t(1, 2, 1, 1), t(1, 4, 1, 2), elsewhere(1, 4, 1, 1)))],
            4: [0, 32],
        },
        (VARIANT, *variant(heads, heads, heads)): {
            0: [t(), heads[0], heads.int()],
            1: [*wrong_heads, t(1, 4, 3, 4), t(2, 4, 3, 8)],
            2: [*wrong_heads, t(1, 4, 5, 8), t(1, 2, 3, 8)],
            3: [t(3, 2), t(3, 3, dtype=BFLOAT), elsewhere(3, 3)],
            4: wrong_per_head,
            5: wrong_per_head,
            14: [-0.1, 1.5, torch.nan],
        },
        (VARIANT, *variant(heads, heads, heads, starts=(starts, starts))): {
            3: [t(3, 3)],
            4: [per_head[None]],
            7: [None, *wrong_starts],
            8: [None, starts[:2], *wrong_starts],
        },
        ("matmul", t(2, 2, 4), t(4, 2)): {0: [t()], 1: [t(), t(3, 2), t(3), t(3, 4, 2), row.float(), elsewhere(4)]},
        ("linear", x, t(4, 4), None, None, None, None): {
            1: [t(), t(4, 3), t(1, 4, 4), t(4, 4).float()],
            2: [t(3), row.float(), elsewhere(4)],
            3: ["tanh"],
            4: term,
            5: term,
        },
        ("linear", x, t(4, 4), None, "geglu", None, None): {1: [t(3, 4), row], 4: [x]},
        ("scaled_linear", x, bytes_, one, None, None, None, None): {
            0: [t(), ints, bytes_],
            1: wrong_weights,
            2: wrong_scales,
            3: [t(3), row.float(), elsewhere(4)],
            4: ["tanh"],
            5: term,
            6: term,
        },
        ("_quantize", x, "fp8", "layer_norm", None, None, 0.25, None, None): {
            0: [t(), ints],
            1: ["fp4"],
            2: ["group_norm"],
            3: vector,
            7: term,
        },
        ("_scaled_product", bytes_[:2], one, bytes_, one, None, None, None, None, "float8_e4m3fn", True): {
            0: [bytes_[0, 0], x],
            1: [t(3)],
            2: wrong_weights,
            3: wrong_scales,
            4: [t(3)],
            5: ["tanh", "geglu"],
            6: [x, *term],
            7: [x],
            8: ["int8"],
        },
        ("add", x, x, 1): {1: [t(3), elsewhere(4)], 2: [True]},
        ("gated_residual", x, x, x): {0: [ints], 1: [t(3), ints], 2: [t(3), ints, elsewhere(4)]},
        ("gated_activation", x, x, "silu"): {0: [ints], 1: [t(3), ints], 2: ["geglu"]},
        ("rms_norm", x, None, 0.25): {0: [t(), ints], 1: vector},
        ("layer_norm", x, None, None, 0.25, None, None): {0: [t(), ints], 1: vector, 2: vector, 4: term, 5: term},
        ("rope", x, row, row, True, None, 0.25): {0: [t(), t(2, 3), ints], 1: [t(), *term], 2: [t(), *term], 4: vector},
        ("group_norm", x, 2, None, None, 0.25, None): {0: [row, ints], 1: [0, -2, 3], 2: vector, 3: vector, 5: ["elu"]},
    }
    return [
        Case(op, (*args[:index], value, *args[index + 1 :]))
        for (op, *args), replacements in wrong.items()
        for index, values in replacements.items()
        for value in values
    ]


def calls(case):
    """Yield the name and the arguments of each op that can take a case: the public one, and its private ones."""
    public = getattr(torch.ops.tuned, case.op).default._schema.arguments
    named = {parameter.name: value for parameter, value in zip(public, case.args, strict=True)}
    private = {"linear": ["_linear_infer", "_linear_train"]}.get(case.op, [f"_{case.op}_infer"])
    for name in [case.op] if case.op.startswith("_") else [case.op, *private]:
        if name == case.op or named.get("dropout_p", 0) == 0:
            parameters = getattr(torch.ops.tuned, name).default._schema.arguments
            yield name, {parameter.name: named[parameter.name] for parameter in parameters}


def outcome(name, arguments, autocast, device):
    """Return a call's results in a tuple, or its exception."""
    try:
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            result = getattr(torch.ops.tuned, name)(**arguments)
    except (RuntimeError, IndexError) as error:
        return error.with_traceback(None)
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)
