"""Load each exported program in a folder, as a server would, and save what it gives for the folder's inputs."""

import sys
from pathlib import Path

import torch

from tests import interpreter
from tests.export.model import traced

if __name__ == "__main__":
    interpreter.speed_up()
    interpreter.round_e4m3_as_a_gpu_does()
    folder = Path(sys.argv[1])
    results = {}
    for path in folder.glob("*.pt2"):
        results[path.stem] = traced(torch.export.load(path).module(), *torch.load(path.with_suffix(".inputs")))
    torch.save(results, folder / "results.pt")
