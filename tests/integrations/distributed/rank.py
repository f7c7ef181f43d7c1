"""One rank: run every function named `check_*` in the given modules, and write down how each went."""

import contextlib
import datetime
import importlib
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import torch_tunedops as tt


def main(folder, *groups):
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=datetime.timedelta(seconds=120))
    outcomes = {}
    for group in groups:
        module = importlib.import_module(f"tests.integrations.distributed.{group}")
        for name in [name for name in vars(module) if name.startswith("check_")]:
            try:
                with tt.settings(tune="off", cache_dir=Path(folder, "cache")):
                    getattr(module, name)()
                outcomes[f"{group}.{name}"] = None
            except Exception:
                outcomes[f"{group}.{name}"] = traceback.format_exc()
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    with contextlib.suppress(RuntimeError):  # A failed check may have left the ranks out of step.
        dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
