"""What outdates a winner, and what does not."""

import importlib
import itertools
import sys
import types

import pytest

from torch_tunedops.library import fingerprint, registry

FILES = {
    "implementation": """
from PACKAGE import helpers
from .limits import REGISTERS as registers

class Kernel:
    "A docstring."
    def program(self):
        from PACKAGE.kernel import kernel
        return kernel, helpers.grid(), {"maxnreg": registers}

def unused():
    return 1
""",
    "helpers": "def grid():\n    return _blocks() + 1\n\ndef _blocks():\n    return 2\n\nOTHER = 3\n",
    "limits": "REGISTERS, WARPS = 168, 4\n",
    "kernel": "import PACKAGE.helpers\n\ndef kernel(x):\n    x += 1\n    if x:\n        x -= 1\n    return x\n",
}
_numbers = itertools.count()


@pytest.fixture
def digest(tmp_path, monkeypatch):
    def digest(old="", new=""):
        package = f"op_{next(_numbers)}"
        (tmp_path / package).mkdir()
        assert old in "".join(FILES.values())
        for name, source in {"__init__": "", **FILES}.items():
            (tmp_path / package / f"{name}.py").write_text(source.replace(old, new).replace("PACKAGE", package))
        monkeypatch.syspath_prepend(tmp_path)
        found = fingerprint.fingerprint(importlib.import_module(f"{package}.implementation").Kernel)
        assert f"{package}.kernel" not in sys.modules
        return found

    return digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("168", "128"),
        ("return 2", "return 2.0"),
        ('"maxnreg"', '"num_warps"'),
        ("x += 1", "x *= 1"),
        ("    return x", "        return x"),
    ],
)
def test_a_change_to_any_code_that_is_used_counts(digest, old, new):
    assert digest(old, new) != digest()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("A docstring.", "Another."),
        ("x += 1", "x += (  # A comment.\n        1\n    )"),
        ("\n", "\r\n"),
        ("return 1", "return 5"),
        ("OTHER = 3", "OTHER = 4"),
    ],
)
def test_comments_formatting_and_other_code_do_not(digest, old, new):
    assert digest(old, new) == digest()


def test_a_module_that_is_not_yet_imported_may_have_relative_imports(digest, monkeypatch):
    monkeypatch.setitem(FILES, "kernel", "from .helpers import OTHER\n\ndef kernel():\n    return OTHER\n")
    assert digest() == digest() != digest("OTHER = 3", "OTHER = 4")


@pytest.mark.parametrize("file", [None, "", "def other(): pass", "half an edit ("])
def test_code_whose_source_cannot_be_read_shares_no_winner(file, tmp_path, monkeypatch):
    """As in a notebook, whose `__main__` has no file."""
    module = types.ModuleType(f"cell_{next(_numbers)}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    if file is not None:
        module.__file__ = str(tmp_path / "cell.py")
        (tmp_path / "cell.py").write_text(file)
    first, second = (type("Kernel", (), {"__module__": module.__name__}) for _ in range(2))
    assert fingerprint.fingerprint(first) == fingerprint.fingerprint(first) != fingerprint.fingerprint(second)


def test_it_is_the_same_on_every_release_of_python(digest):
    assert digest() == "3efd399f5928df06"


@pytest.mark.parametrize("op", [op for op in registry.OPS if op.implementations], ids=lambda op: type(op).__name__)
def test_an_op_reaches_its_kernels_and_not_the_tuner(op, monkeypatch):
    read, seen = fingerprint._read, []
    monkeypatch.setattr(fingerprint, "remembered", lambda key, compute: compute())
    monkeypatch.setattr(fingerprint, "_read", lambda name: seen.append(name) or read(name))
    fingerprint.fingerprint.__wrapped__(*op.implementations)
    used = [name for name in seen if read(name)[0]]
    assert any(name.name.startswith("tuned_") for name in used)
    assert {name.module for name in used if ".tuning." in name.module} <= {"torch_tunedops.tuning.contract"}


def test_a_later_process_reads_no_source_unless_some_has_changed(tmp_path, monkeypatch):
    def again():
        return fingerprint.fingerprint.__wrapped__(*registry.OPS[0].implementations)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    first = again()
    monkeypatch.setattr(fingerprint, "_hash", lambda *args: "read again")
    assert again() == first
    monkeypatch.setattr(fingerprint, "source_digest", lambda: "another release")
    assert again() == "read again"
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "no folder"))
    assert again() == "read again"
