import pytest

from torch_tunedops.cli import main
from torch_tunedops.ops.attention.op import dispatcher


class Command:
    """Runs `tunedops` in this process, which spares each test the import of torch."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        dispatcher.forget()
        returned, output = main(list(map(str, arguments))), self._capsys.readouterr()
        assert returned == status, output
        return output

    def fails(self, *arguments):
        """Return the one line that a failure prints."""
        (line,) = self(*arguments, status=1).err.splitlines()
        return line


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEDOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tunedops(root, capsys):
    yield Command(capsys)
    dispatcher.forget()
