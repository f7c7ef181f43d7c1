"""The 8-bit benchmark's own code, on miniatures."""

import json

import pytest
import torch
from torchao.quantization import Float8Tensor, PerRow

import torch_tunedops as tt
from benchmarks import torchao_linears
from benchmarks.eight_bit import cases, race, worker
from benchmarks.eight_bit.command import main
from benchmarks.process import Entrant
from benchmarks.runner import Options
from benchmarks.timing import Effort
from torch_tunedops.tuning import search


def test_contenders_are_timed_and_compared_at_full_depth(tmp_path, capsys):
    output = tmp_path / "results.json"
    assert main(["--smoke", "--only", "Qwen", "--contenders", "bf16", "torchao", "--output", str(output)]) == 0
    (row,) = json.loads(output.read_text())["sections"]["eight_bit"]["rows"]
    exact, rounded = row["contenders"].values()
    assert rounded["speedups"] == {"bf16": pytest.approx(exact["us"] / rounded["us"]), "torchao": 1}
    assert exact["error"] == 0 < rounded["error"] < 0.2
    assert (rounded["kept_linears"], rounded["late_graphs"]) == ([], 0)
    printed = capsys.readouterr().out
    assert main(["--report", str(output)]) == 0
    assert capsys.readouterr().out == printed


@pytest.fixture
def contender_for(tmp_path, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    monkeypatch.setattr(search, "exclusive", search.exclusive)  # A contender replaces all three for its process.
    monkeypatch.setattr(search, "EFFORTS", dict(search.EFFORTS))
    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *args, **kwargs: None)
    return lambda model, name: worker.Contender(model, name, "cpu", True, str(tmp_path / "lock"))


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.model)
def test_at_the_real_depth_blocks_differ_and_the_result_is_sane_and_repeats(case, contender_for):
    contender = contender_for(case.model, "bf16")
    contender._depths = case.depths
    shallow = contender.step()
    contender.grow()
    deep = contender.step()
    for kind, depth in case.depths.items():
        assert len({tuple(x.weight[0].tolist()) for x in map(query_of, contender._blocks(kind))}) == depth
    assert 0.3 < deep.std() < 5
    assert (deep - shallow).norm() > 0.3 * deep.norm()
    contender.shrink()
    assert torch.equal(contender.step(), shallow)
    contender.grow()
    assert torch.equal(contender.step(), deep)


@pytest.mark.parametrize("name", ["fp8", "int8", "torchao-same"])
def test_every_block_has_the_linears_converted_that_a_whole_model_would(name, contender_for):
    whole, grown = contender_for("qwen", "bf16"), contender_for("qwen", name)
    whole.grow()
    grown.grow()
    linears = {name: x for name, x in grown._model.named_modules() if isinstance(x, torch.nn.Linear)}
    assert [name for name, x in linears.items() if type(x) is not torch.nn.Linear] == tt.quantize(whole._model) != []


def query_of(block):
    return (block.attn if hasattr(block, "attn") else block.attn1).to_q


class Crowded:
    """A process on a GPU that has room for two models."""

    def __init__(self, grown, failing=None):
        self.grown, self.failing = grown, failing

    def ask(self, method, *args, timeout=None):
        if method in (self.failing, "shrink"):
            self.grown.remove(self)
        if method == self.failing:
            raise RuntimeError("out of order")
        if method == "grow":
            self.grown.add(self)
        assert len(self.grown) <= 2 and (method != "time" or self in self.grown)
        return {"has_room": len(self.grown) < 2, "inspect": {}}.get(method, 1.0)


def test_contenders_make_room_for_each_other_and_outlive_a_failure(tmp_path):
    team, grown = [Entrant(name, tmp_path) for name in "abcd"], set()
    for entrant in team:
        entrant.process = Crowded(grown, "time" if entrant.name == "d" else None)
    options, plan = Options("cpu", Effort(4, 0, 0)), race.Plan([], tmp_path, 1, False)
    turns = [entrant.name for entrant in race.turns(team, options, plan)]
    assert sorted(turns) == sorted("abc" * 4)
    assert turns[3:6] == turns[2::-1]
    assert team[3].figures["failure"] == "out of order"


def test_torchaos_fp8_on_the_cpu_multiplies_its_own_tensors():
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.Linear(16, 8)), torch.randn(2, 5, 32)
    assert torchao_linears.quantize(model.requires_grad_(False), only=["0"]) == ["0"]
    factors = [Float8Tensor.from_hp(y, granularity=PerRow()).dequantize() for y in (x, model[0].weight)]
    torch.testing.assert_close(model[0](x), torch.nn.functional.linear(*factors, model[0].bias))
