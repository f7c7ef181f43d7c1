"""What the import system, diffusers and transformers see while a patch is on, and after it."""

import importlib
import sys
from importlib import metadata, util

import pytest

import torch_tunedops as tt
from tests.integrations.checks import require

NAMES = ("flash_attn", "flash_attn_3", "flash_attn_interface", "sageattention", "xformers")


def loaded():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] in NAMES}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write files into a folder that is first on the path."""

    def install(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield install
    for name in loaded():
        del sys.modules[name]


@pytest.mark.parametrize(
    ("patch", "module", "distribution", "version"),
    [
        (tt.patch_flash_attn, "flash_attn", "flash-attn", "2.8.3"),
        (tt.patch_flash_attn, "flash_attn_interface", "flash_attn_3", "3.0.0"),
        (tt.patch_sageattention, "sageattention", "SageAttention", "2.2.0"),
    ],
)
def test_a_package_is_there_until_the_last_handle_goes(patch, module, distribution, version):
    def state():
        return list(sys.meta_path), loaded(), [x.version for x in metadata.distributions(name=distribution)]

    before, first = state(), patch()
    with patch():
        first.remove()
        first.remove()
        assert util.find_spec(module).origin.startswith(tt.__path__[0])
        assert importlib.import_module(module).__version__ == metadata.version(distribution) == version
        assert util.find_spec(module).name == module
    assert state() == before


@pytest.mark.parametrize("imported", [False, True])
def test_a_real_package_gives_way_and_comes_back(imported, install):
    install(
        {
            "flash_attn/__init__.py": "flash_attn_func = 'real'",
            "flash_attn/bert_padding.py": "pad_input = 'real'",
            "flash_attn/modules.py": "from flash_attn import flash_attn_func",
            "flash_attn-2.5.0.dist-info/METADATA": "Name: flash_attn\nVersion: 2.5.0",
        }
    )
    early = importlib.import_module("flash_attn") if imported else None
    with tt.patch_flash_attn():
        from flash_attn import bert_padding, flash_attn_func, modules

        assert flash_attn_func is modules.flash_attn_func is tt.flash_attn_func
        assert not imported or early.flash_attn_func is tt.flash_attn_func
        assert (bert_padding.pad_input, metadata.version("flash_attn")) == ("real", "2.8.3")
    import flash_attn.modules

    assert flash_attn.flash_attn_func == flash_attn.modules.flash_attn_func == "real"
    assert metadata.version("flash_attn") == "2.5.0" and (flash_attn is early) == imported


def test_xformers_does_not_find_ours(install):
    probe = "import flash_attn\nextension = flash_attn.extension"
    install({"flash_attn.py": "extension = 'real'", "xformers/__init__.py": "", "xformers/ops.py": probe})
    with tt.patch_flash_attn():
        ours = importlib.import_module("flash_attn")
        assert importlib.import_module("xformers.ops").extension == "real"
        assert importlib.import_module("flash_attn") is ours


def test_what_is_not_served_is_named(install):
    install({"flash_attn.py": ""})
    with tt.patch_flash_attn():
        from flash_attn import flash_attn_with_kvcache

        with pytest.raises(NotImplementedError, match=r"flash_attn\.flash_attn_with_kvcache"):
            flash_attn_with_kvcache(None, None, None)
        with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.modules"):
            importlib.import_module("flash_attn.modules")


def test_diffusers_looks_again():
    dispatch = require("diffusers.models.attention_dispatch")

    def usable():
        return dispatch._CAN_USE_FLASH_ATTN, dispatch._CAN_USE_FLASH_ATTN_3, dispatch._CAN_USE_SAGE_ATTN

    before = usable(), dispatch.is_flash_attn_version("==", "2.8.3")
    with tt.patch_flash_attn(), tt.patch_sageattention():
        assert all(usable()) and dispatch.is_flash_attn_version("==", "2.8.3")
        assert dispatch.flash_attn_func is tt.flash_attn_func
    assert (usable(), dispatch.is_flash_attn_version("==", "2.8.3")) == before
