"""Start ranks with `torchrun` on the loopback interface, and collect what each found."""

import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch

import torch_tunedops  # noqa: F401
from tests.subprocesses import ROOT


def torchrun(ranks, folder, *groups, **environment):
    """Run the checks of `groups`. Return for each rank a dict from a check's name to its traceback, or None."""
    command = [sys.executable, "-m", __spec__.name, str(ranks), str(folder), *groups]
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        try:
            output = launcher.communicate(timeout=600)[0]
        finally:
            launcher.send_signal(signal.SIGTERM)  # It passes this on to any rank that is still running.
    assert launcher.returncode == 0, output[-6000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def main(ranks, folder, *groups):
    """Imports take longer than the checks, so without a GPU the ranks are forked from a launcher that has done them."""
    from torch.distributed import run

    assert "torch.distributed.tensor" not in sys.modules
    method = "spawn" if torch.cuda.is_available() else "fork"
    for group in groups:
        importlib.import_module(f"{__package__}.{group}")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options += [f"--start-method={method}", f"--log-dir={folder}", "--run-path"]
    run.main([*options, str(Path(__file__).with_name("rank.py")), folder, *groups])


if __name__ == "__main__":
    main(*sys.argv[1:])
