from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from tests.arch.gpus import gpu
from torch_tunedops._compat import toolchain
from torch_tunedops.arch import Arch, description, detect, detection, interpreting


@pytest.fixture
def driver(monkeypatch):
    """Stand in for the GPU driver: `driver.gpus` lists the devices, and `driver.asked` the questions."""
    driver = SimpleNamespace(gpus=[], asked=[], current=0)
    monkeypatch.setattr(detection, "_INTERPRETING", False)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: driver.current)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: driver.asked.append(i) or driver.gpus[i])
    monkeypatch.setattr(toolchain, "gpu_fault", lambda: None)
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


@pytest.mark.parametrize(("name", "kib"), [("gfx950", 160), ("gfx1101", 64), ("gfx1030", 64)])
def test_a_size_that_rocm_does_not_report_comes_from_the_table(driver, monkeypatch, name, kib):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    driver.gpus.append(SimpleNamespace(name="Card", gcnArchName=name, warp_size=64, multi_processor_count=1))
    assert detect(torch.device("cuda:0")).shared_memory == kib * 1024


def test_a_driver_error_is_not_remembered(driver):
    with pytest.raises(IndexError):
        detect(torch.device("cuda:0"))
    driver.gpus.append(nvidia(8, 0))
    assert detect(torch.device("cuda:0")).name == "sm80"


@pytest.mark.parametrize(
    ("product", "name", "kib"),
    [("Ascend910B3", "ascend910b", 192), ("Ascend910B4-1", "ascend910b", 192), ("Ascend310P3", "ascend310p", 0)],
)
def test_ascend(monkeypatch, product, name, kib):
    class Npu:
        current_device = staticmethod(lambda: 0)
        get_device_properties = staticmethod(lambda index: SimpleNamespace(name=product))

    monkeypatch.setattr(torch, "npu", Npu, raising=False)
    arch = detect(SimpleNamespace(type="npu", index=None))  # torch.device takes "npu" only with torch_npu loaded.
    assert arch == Arch(name, product, 0, kib * 1024, GPUTarget("npu", product, 0))
    assert (arch.vendor, arch.wave_size, arch.has_matrix_units, arch.donor) == ("ascend", 0, False, None)
    assert f"no launch path on {product}" in arch.obstacle


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("sm80", set()),
        ("sm90", {"tma", "wgmma"}),
        ("sm100", {"tma"}),
        ("sm120", {"tma"}),
        ("gfx90a", {"mfma"}),
        ("gfx1201", set()),
    ],
)
def test_features(name, features):
    arch = gpu(name)
    assert (arch.has_matrix_units, arch.obstacle, arch.donor) == (True, None, None)
    assert {feature for feature in ("tma", "wgmma", "mfma") if getattr(arch, f"has_{feature}")} == features


@pytest.mark.parametrize("reserve", [False, True])
def test_only_hopper_takes_descriptors_where_they_reserve_memory(monkeypatch, reserve):
    monkeypatch.setattr(description, "DESCRIPTORS_RESERVE_MEMORY", reserve)
    taking = [name for name in ("sm89", "sm90", "sm100", "sm103", "sm120", "gfx942") if gpu(name).takes_descriptors]
    assert taking == (["sm90"] if reserve else ["sm90", "sm100", "sm103", "sm120"])


@pytest.mark.parametrize("name", ["cpu", "mps", "meta"])
def test_devices_without_kernels(driver, name):
    arch = detect(torch.device(name))
    assert (arch.has_matrix_units, arch.is_interpreter, arch.target) == (False, False, None)
    assert arch.obstacle == f"there are no kernels for {name}"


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
