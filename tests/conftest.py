"""Set-up shared by every test. Without a GPU, kernels run in Triton's interpreter."""

import gc
import logging
import os
import tempfile

import hypothesis
import pytest
import torch

HAS_GPU = torch.cuda.is_available()

# Triton reads this when a kernel is defined, so it has to be set before anything imports triton.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests import interpreter

    interpreter.speed_up()
    interpreter.round_e4m3_as_a_gpu_does()

# Or else Inductor tries each of the CPU's instruction sets on a program of its own, in a new process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

hypothesis.settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("repeatable")


def pytest_configure(config):
    """Keep the user's settings out of the tests, and the tests out of the user's cache, from collection onwards."""
    cache = tempfile.TemporaryDirectory(prefix="tunedops-tests-")
    config.add_cleanup(cache.cleanup)
    for name in [name for name in os.environ if name.startswith("TUNEDOPS_")]:
        del os.environ[name]
    os.environ["TUNEDOPS_CACHE_DIR"] = cache.name


def pytest_report_header():
    import triton

    where = torch.cuda.get_device_name() if HAS_GPU else "Triton's interpreter"
    return f"torch {torch.__version__}, Triton {triton.__version__}, on {where}"


def pytest_collection_modifyitems(items):
    if not HAS_GPU:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    # Or else each full collection would walk through the millions of objects that the imports have made.
    gc.freeze()
    gc.set_threshold(50_000)
    # pytest listens to loggers that do not propagate, and PyTorch dumps every graph to this one if anyone listens.
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"
