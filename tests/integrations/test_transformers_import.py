"""`import torch_tunedops` is enough, before or after transformers, and never imports it."""

import sys
import warnings

import torch_tunedops as tt
from tests.subprocesses import run_compiling


def test_the_name_is_registered_in_either_order():
    assert run_compiling("tests.integrations.test_transformers_import").split() == ["registered", "registered"]


def import_in_both_orders():
    """Runs in a fresh process, and in only one, since these imports take many seconds."""
    assert not any(name.partition(".")[0] == "transformers" for name in sys.modules)
    sys.modules.update(dict.fromkeys(["accelerate", "kernels", "torchao"]))  # Optional, and slow to import.
    warnings.filterwarnings("error", message="torch_tunedops")
    from transformers import AttentionInterface, AttentionMaskInterface

    def check_and_forget():
        for interface in (AttentionInterface, AttentionMaskInterface):
            del interface._global_mapping["tuned"]
        print("registered")

    check_and_forget()
    tt._transformers.register()  # What the package's import does, now with transformers there first.
    check_and_forget()


if __name__ == "__main__":
    import_in_both_orders()
