"""The node inside ComfyUI, which is no package. COMFYUI names a copy, whose requirements must be installed."""

import json
import os

import pytest

from tests.subprocesses import run_module


@pytest.mark.skipif("COMFYUI" not in os.environ, reason="COMFYUI names no copy of ComfyUI")
def test_a_sampler_runs_on_our_kernels():
    env = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "TUNEDOPS_TUNE": "off"}
    found = json.loads(run_module("tests.integrations.in_comfyui", os.environ["COMFYUI"], env=env).splitlines()[-1])
    assert found["plain"]["kernels"] == {}
    assert found["exact"]["kernels"] == found["registered"]["kernels"] == {"portable": 4}
    assert found["int8"]["kernels"] == {"portable_int8": 4}
    assert found["exact"]["error"] == found["registered"]["error"] < 0.02 and found["int8"]["error"] < 0.05
