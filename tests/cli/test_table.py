from types import SimpleNamespace

import pytest
import torch

from torch_tunedops.arch import Arch, Row, detect, load, parse
from torch_tunedops.cli import main, make_table
from torch_tunedops.library import registry
from torch_tunedops.ops.attention import table_shapes
from torch_tunedops.tuning.contract import Config
from torch_tunedops.tuning.tabulate import Region

SMALL = [
    ("default", {"qk_dim": {"max": 64}}, [table_shapes.Probe(1, 1, 40, 72, dim, torch.float16) for dim in (40, 64)])
]


def test_the_command_writes_a_table_that_serves_its_calls(monkeypatch, tmp_path, device):
    monkeypatch.setattr(table_shapes, "ENTRIES", SMALL)
    monkeypatch.setattr(table_shapes, "DROPOUT_ENTRIES", [])
    monkeypatch.setattr(make_table, "load", lambda name: load("sm90"))
    assert main(["table", "--op", "flash_attn", "--output", str(tmp_path / "new.json")]) == 0
    table = parse((tmp_path / "new.json").read_bytes())
    for task in registry.table_shapes("flash_attn", detect(torch.device(device)), torch.device(device))[0].tasks:
        ours = [row for row in table.ops["flash_attn"] if row.matches(task.key()) and row.implementation != "native"]
        assert len(ours) == (2 if ours[0].implementation == "hopper" else 1)
        assert all(row.origin == "measured" and task.accepts(Config(row.implementation, row.options)) for row in ours)
    assert {"dropout", "fp32"} <= {row.kind for row in table.ops["flash_attn"]}
    assert all(table.ops[op] == rows for op, rows in load("sm90").ops.items() if op != "flash_attn")


def test_every_op_is_measured_by_default_and_an_entry_that_fails_is_left_out(monkeypatch, tmp_path, capsys):
    def measure(op, region, mode):
        if op == "broken":
            raise RuntimeError("no config serves it")
        return [Row({}, "native", (), "measured", kind=region.kind)]

    regions = [Region("fp32", {}, [], {})]
    ops = [SimpleNamespace(name=name, table_shapes=lambda *_: regions) for name in ("broken", "flash_attn", "new")]
    monkeypatch.setattr(registry, "OPS", ops)
    monkeypatch.setattr(make_table, "load", lambda name: load("sm90"))
    monkeypatch.setattr(make_table.tabulate, "measure", measure)
    assert main(["table", "--output", str(tmp_path / "new.json")]) == 1
    assert "1 of 3 entries could not be measured" in capsys.readouterr().err
    ops, measured = parse((tmp_path / "new.json").read_bytes()).ops, measure("new", regions[0], "quick")
    assert (list(ops["broken"]), list(ops["new"])) == ([], measured)
    assert list(ops["flash_attn"]) == measured + [row for row in load("sm90").ops["flash_attn"] if row.kind != "fp32"]


def test_an_unknown_op_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["table", "--op", "sdpa"])
    assert "flash_attn" in capsys.readouterr().err


def test_a_path_that_cannot_be_written_is_refused_before_measuring(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(make_table.tabulate, "measure", None)
    assert main(["table", "--output", str(tmp_path / "missing" / "new.json")]) == 1
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sm90", "sm89"])
def test_each_entry_is_measured_on_calls_that_it_is_the_first_to_serve(name):
    from triton.backends.compiler import GPUTarget

    arch = Arch(name, name, 128, load(name).facts.shared_memory, GPUTarget("cuda", int(name[2:]), 32))
    regions = registry.table_shapes("flash_attn", arch, torch.device("meta"))
    rows = [Row(region.when, "portable", (), "measured", kind=region.kind) for region in regions]
    for index, region in enumerate(regions):
        assert len(region.tasks) >= 2
        for task in region.tasks:
            assert [row.matches(task.key()) for row in rows].index(True) == index
        proposed = {config for task in region.tasks for config in task.candidates(False)}
        assert any(all(task.accepts(config) for task in region.tasks) for config in proposed)
