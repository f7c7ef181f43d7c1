"""`python -m benchmarks.tolerance`."""

import os

import torch

if __name__ == "__main__":
    # For --smoke. Triton reads the variable on import, so it comes before ours.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

    from benchmarks.tolerance.command import main

    raise SystemExit(main())
