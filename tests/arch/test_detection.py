from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from torch_tunedops.arch import Arch, detect, detection, interpreting


@pytest.fixture
def driver(monkeypatch):
    """Stand in for the GPU driver: `driver.gpus` lists the devices, and `driver.asked` the questions."""
    driver = SimpleNamespace(gpus=[], asked=[], current=0)
    monkeypatch.setattr(detection, "_INTERPRETING", False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: driver.current)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: driver.asked.append(i) or driver.gpus[i])
    detection._gpu.cache_clear()
    yield driver
    detection._gpu.cache_clear()


def nvidia(major, minor):
    return SimpleNamespace(
        name="Card", major=major, minor=minor, multi_processor_count=132, shared_memory_per_block_optin=232448
    )


def test_nvidia_is_asked_once_for_each_device(driver):
    driver.gpus += [nvidia(9, 0), nvidia(8, 6)]
    assert detect(torch.device("cuda")) == Arch("sm90", "Card", 132, 232448, GPUTarget("cuda", 90, 32))
    driver.current = 1
    assert [detect(torch.device(name)).name for name in ("cuda", "cuda:0", "cuda:1")] == ["sm86", "sm90", "sm86"]
    assert driver.asked == [0, 1]


def test_rocm_suffixes_are_stripped(driver, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    driver.gpus.append(
        SimpleNamespace(
            name="MI300X",
            gcnArchName="gfx942:sramecc+:xnack-",
            warp_size=64,
            multi_processor_count=304,
            shared_memory_per_block=65536,
        )
    )
    assert detect(torch.device("cuda:0")) == Arch("gfx942", "MI300X", 304, 65536, GPUTarget("hip", "gfx942", 64))


@pytest.mark.parametrize(
    ("target", "matrix_units", "tma", "wgmma"),
    [
        (75, False, False, False),
        (80, True, False, False),
        (90, True, True, True),
        (100, True, True, False),
        (120, True, True, False),
        ("gfx90a", True, False, False),
        ("gfx1201", True, False, False),
        ("gfx940", False, False, False),
        ("gfx1030", False, False, False),
        ("gfx1250", False, False, False),
    ],
)
def test_features(target, matrix_units, tma, wgmma):
    name, backend = (f"sm{target}", "cuda") if isinstance(target, int) else (target, "hip")
    arch = Arch(name, "Card", 1, 65536, GPUTarget(backend, target, 32))
    assert (arch.has_matrix_units, arch.has_tma, arch.has_wgmma) == (matrix_units, tma, wgmma)


@pytest.mark.parametrize("name", ["cpu", "mps", "meta"])
def test_devices_without_kernels(driver, name):
    arch = detect(torch.device(name))
    assert (arch.has_matrix_units, arch.is_interpreter, arch.target) == (False, False, None)


def test_the_interpreter_serves_cpu_and_cuda(monkeypatch):
    monkeypatch.setattr(detection, "_INTERPRETING", True)
    arch = detect(torch.device("cpu"))
    assert (arch.name, arch.is_interpreter, arch.has_matrix_units, arch.has_tma) == ("interpreter", True, True, False)
    assert detect(torch.device("cuda:3")) == arch
    assert not detect(torch.device("mps")).has_matrix_units


def test_interpreting_is_fixed_at_import(monkeypatch):
    before = interpreting()
    monkeypatch.setenv("TRITON_INTERPRET", "0" if before else "1")
    assert interpreting() == before


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_triton():
    import triton

    assert detect(torch.device("cuda")).target == triton.runtime.driver.active.get_current_target()
