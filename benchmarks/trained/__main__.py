"""`python -m benchmarks.trained`."""

import os

import torch

if __name__ == "__main__":
    # Otherwise `scaled_linear` would not round its input on the CPU. Triton reads the variable on import.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

    from benchmarks.trained.command import main

    raise SystemExit(main())
