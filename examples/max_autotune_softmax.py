"""Tune a softmax with `@tt.max_autotune`, and run it eagerly and inside `torch.compile`.

Run `python examples/max_autotune_softmax.py`. Without a GPU, set `TRITON_INTERPRET=1`.
"""

import torch
import triton
import triton.language as tl

import torch_tunedops as tt


@tt.max_autotune(
    configs=[triton.Config({"ROWS": rows}) for rows in (1, 2, 4)],
    key=["rows", "columns"],
    kernel_type="vector",
    waves_per_eu=[0, 2],  # AMD's. Other vendors leave it out.
    reference=lambda args: {"out": args["x"].float().softmax(-1)},
)
@triton.heuristics({"WIDTH": lambda args: triton.next_power_of_2(args["columns"])})
@triton.jit
def softmax_kernel(x, out, rows, columns, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    offsets = tl.minimum(row, rows - 1).to(tl.int64) * columns + column
    scores = tl.load(x + offsets, column < columns, other=-float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    tl.store(out + offsets, weights / tl.sum(weights, 1, keep_dims=True), (row < rows) & (column < columns))


def softmax(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    rows, columns = x.shape
    softmax_kernel[lambda meta: (triton.cdiv(rows, meta["ROWS"]),)](x, out, rows, columns)
    return out


def main() -> None:
    if not torch.cuda.is_available() and not triton.knobs.runtime.interpret:
        raise SystemExit("There is no GPU. Set TRITON_INTERPRET=1 to run on the CPU.")
    x = torch.randn(4096, 1000, device="cuda") if torch.cuda.is_available() else torch.randn(8, 100)
    for name, function in {"eager": softmax, "compiled": torch.compile(softmax, fullgraph=True)}.items():
        with tt.trace() as calls:
            torch.testing.assert_close(function(x), x.softmax(-1))
        print(f"{name}: {calls[0].config} from the {calls[0].source}")
    print(f"best config: {softmax_kernel.best_config}")
    if softmax_kernel.gain is not None:
        print(f"gain over the untuned config: {softmax_kernel.gain:.2f}x")


if __name__ == "__main__":
    main()
