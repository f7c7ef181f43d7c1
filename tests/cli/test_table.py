import pytest
import torch

from torch_tunedops.arch import Arch, detect, load, parse
from torch_tunedops.cli import main, make_table
from torch_tunedops.ops.attention import survey
from torch_tunedops.tuning.contract import Config

SMALL = [("default", {"qk_dim": {"max": 64}}, [survey.Probe(1, 1, 40, 72, dim, torch.float16) for dim in (40, 64)])]


def test_the_command_writes_a_table_that_serves_its_calls(monkeypatch, tmp_path, device):
    monkeypatch.setattr(survey, "ENTRIES", SMALL)
    monkeypatch.setattr(make_table, "load", lambda name: load("sm90"))
    assert main(["table", "--output", str(tmp_path / "new.json")]) == 0
    table = parse((tmp_path / "new.json").read_bytes())
    for task in survey.regions(detect(torch.device(device)), torch.device(device))[0].tasks:
        ours = [row for row in table.ops["flash_attn"] if row.matches(task.key()) and row.implementation != "native"]
        assert len(ours) == (2 if ours[0].implementation == "hopper" else 1)
        assert all(row.origin == "measured" and task.accepts(Config(row.implementation, row.options)) for row in ours)
    assert {"dropout", "fp32"} <= {row.kind for row in table.ops["flash_attn"]}
    assert table.ops["flash_attn_backward"] == load("sm90").ops["flash_attn_backward"]


def test_a_path_that_cannot_be_written_is_refused_before_measuring(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(survey, "regions", None)
    assert main(["table", "--output", str(tmp_path / "missing" / "new.json")]) == 1
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sm90", "sm89"])
def test_each_entry_is_measured_on_calls_that_it_is_the_first_to_serve(name):
    from triton.backends.compiler import GPUTarget

    arch = Arch(name, name, 128, load(name).facts.shared_memory, GPUTarget("cuda", int(name[2:]), 32))
    regions = survey.regions(arch, torch.device("meta"))
    rows = [make_table.Row(region.when, "portable", (), "measured", kind=region.kind) for region in regions]
    for index, region in enumerate(regions):
        assert len(region.tasks) >= 2
        for task in region.tasks:
            assert [row.matches(task.key()) for row in rows].index(True) == index
        proposed = {config for task in region.tasks for config in task.candidates(False)}
        assert any(all(task.accepts(config) for task in region.tasks) for config in proposed)
