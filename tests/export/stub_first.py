"""Load the stub where the package is absent, and record what it does. Then import the package, and record that.

python -m tests.export.stub_first LIBRARY FOLDER DEVICE
"""

import sys
from pathlib import Path

import torch

from tests.export import cases, probes
from tests.export.schemas import kernel_sources, registered


def main(library, folder, device):
    copy = folder / "copy.so"
    copy.write_bytes(library.read_bytes())
    for path in (library, library, copy):
        torch.ops.load_library(path)

    found = {"schemas": registered(), "outcomes": {}}
    ops = sorted(name.removeprefix("tuned::") for name in found["schemas"] if "::_" not in name)
    kinds = {"good": cases.good(ops, device), "variants": cases.variants(device), "mistakes": cases.mistakes(device)}
    kinds["8-bit"] = cases.eight_bit(device)
    for kind, chosen in kinds.items():
        for number, case in enumerate(chosen):
            for name, arguments in cases.calls(case):
                found["outcomes"][kind, number, name] = cases.outcome(name, arguments, case.autocast, device)
    found["probes"] = probes.of_variant(device)

    args = torch.load(folder / "inputs.pt")
    program = torch.export.load(folder / "model.pt2").module()
    with torch.no_grad():
        found["program"] = program(*args)
    assert "torch_tunedops" not in sys.modules

    from tests import interpreter
    from tests.export.model import traced  # Imports the package.

    interpreter.speed_up()
    interpreter.round_e4m3_as_a_gpu_does()
    found["afterwards"] = registered(), kernel_sources(), traced(program, *args)
    torch.save(found, folder / "found.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
