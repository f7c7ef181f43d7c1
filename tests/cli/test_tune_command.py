import io
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tunedops as tt
from tests.subprocesses import ROOT
from tests.tuning.samples import CALLS, WINNERS, edited
from torch_tunedops.arch import detection
from torch_tunedops.cli import tune
from torch_tunedops.ops.attention.op import dispatcher
from torch_tunedops.ops.attention.tunable import AttentionTunable
from torch_tunedops.tuning import calls, inventory


def serve(device):
    """Make the sample's first call as a new process with tune="off" would, and say where its config came from."""
    dispatcher.forget()
    query, key, value, mask, *_ = calls.load(CALLS)[0].zeros(torch.device(device))
    with tt.settings(tune="off"), tt.trace() as traced:
        torch.ops.tuned.flash_attn(query, key, value, mask)
    return traced[0].source


def test_record_tune_export_import_serve(tunedops, tmp_path, monkeypatch, device):
    monkeypatch.setenv("TUNEDOPS_MISSES_FILE", str(tmp_path / "misses.json"))
    assert serve(device) != "cache"
    # Another process, which knows of this one only by the file, and inherits a server's settings.
    command = [sys.executable, "-m", "torch_tunedops", "tune"]
    environment = {**os.environ, "TUNEDOPS_TUNE": "off"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "1 tuned, 0 cached" in done.stdout, done.stderr
    assert serve(device) == "cache"
    tunedops("cache", "export", tmp_path / "w.json")
    tunedops("cache", "clear")
    assert serve(device) != "cache"
    assert "will not serve" not in tunedops("cache", "import", tmp_path / "w.json").out
    assert serve(device) == "cache"


def test_a_miss_is_tuned_at_the_precision_at_which_it_was_met(tunedops, tmp_path, device):
    x = torch.ones(1, 1, 40 if device == "cpu" else 2048, 64, dtype=torch.float16, device=device)

    def sources():
        dispatcher.forget()
        with tt.trace() as traced:
            for precision in ("int8", "exact"):
                with tt.settings(tune="off", attention_precision=precision, misses_file=tmp_path / "misses.json"):
                    torch.ops.tuned.flash_attn(x, x, x)
        return {call.source for call in traced}

    assert "cache" not in sources()
    with tt.settings(attention_precision="fp8"):
        assert "2 tuned" in tunedops("tune", tmp_path / "misses.json").out
    assert sources() == {"cache"}
    assert "outdated" not in tunedops("cache", "list").out


def test_a_miss_is_tuned_under_the_switches_with_which_it_was_met(tunedops, tmp_path, device):
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends, set_priority=True), tt.settings(misses_file=tmp_path / "misses.json"):
        assert serve(device) != "cache"
    assert "1 tuned" in tunedops("tune", tmp_path / "misses.json").out
    assert serve(device) != "cache"
    with sdpa_kernel(backends, set_priority=True):
        assert serve(device) == "cache"


def test_an_imported_config_that_the_op_does_not_accept_is_never_launched(tunedops, tmp_path, device):
    tunedops("tune", CALLS)
    export = json.loads(tunedops("cache", "export", "-").out)
    export["entries"][0]["config"]["num_warps"] = 4096
    (tmp_path / "w.json").write_text(json.dumps(export))
    assert "1 replaced" in tunedops("cache", "import", tmp_path / "w.json").out
    assert serve(device) in ("table", "donor", "default")


@pytest.fixture
def mixed(tmp_path):
    """The sample, with its second call in a dtype that only PyTorch serves."""
    (tmp_path / "mixed.json").write_text(CALLS.read_text().replace("bfloat16", "float64"))
    return tmp_path / "mixed.json"


def test_each_result_is_reported_and_a_second_run_searches_nothing(tunedops, mixed):
    _, first, second, total = tunedops("tune", mixed).out.splitlines()
    assert first.startswith("[1/2] flash_attn float16[1,2,24,16]") and ": tuned: " in first
    assert "skipped: PyTorch serves it, since the kernels take float16, bfloat16 and float32, not" in second
    assert total == "1 tuned, 0 cached, 1 skipped, 0 failed"
    assert "0 tuned, 1 cached, 1 skipped" in tunedops("tune", mixed, mixed).out


@pytest.mark.skipif(torch.cuda.is_available(), reason="a search of the whole space takes minutes on a GPU")
def test_max_replaces_quick_but_not_the_other_way_round(tunedops, root, mixed):
    for mode, outcome, saved in [("quick", "tuned", "quick"), ("MAX", "tuned", "max"), ("Quick", "cached", "max")]:
        assert f"1 {outcome}" in tunedops("tune", mixed, "--mode", mode).out
        assert [entry.tune for _, entry in inventory.scan(root).entries] == [saved]


def test_named_models_are_tuned_at_their_real_size(tunedops, root):
    assert "3 tuned, 0 cached, 0 skipped" in tunedops("tune", "--model", "Wan-14B", "wan-vae", "--op", "Flash_Attn").out
    keys = [dict(identity.key) for identity, _ in inventory.scan(root).entries]
    assert sorted((key["qk_dim"], key["kv_len"]) for key in keys) == [(128, 512), (128, 2**17), (384, 2**13)]


def test_a_models_other_ops_are_tuned_too(tunedops, root):
    assert "0 skipped, 0 failed" in tunedops("tune", "--model", "clip").out
    assert {identity.op for identity, _ in inventory.scan(root).entries} == {"flash_attn", "linear"}
    assert "Tuning 3 calls" in tunedops("tune", "--model", "clip", "--op", "linear", "rope").out


def test_a_failing_call_does_not_stop_the_rest(tunedops, tmp_path):
    good = calls.load(CALLS)[0]
    listed = [calls.RecordedCall("flash_attn", good.arguments[:2]), calls.RecordedCall("later_op", ()), good]
    (tmp_path / "calls.json").write_bytes(calls.encode(listed))
    output = tunedops("tune", tmp_path / "calls.json", status=1)
    assert "failed: TypeError" in output.out and "skipped: this release has no op named 'later_op'" in output.out
    assert "1 tuned, 0 cached, 1 skipped, 1 failed" in output.out
    assert output.err == "tunedops: 1 of 3 calls could not be tuned\n"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), KeyboardInterrupt()], ids=["memory", "ctrl-c"])
def test_a_search_that_ends_early_says_why(tunedops, monkeypatch, error):
    def trial(task):
        raise error

    monkeypatch.setattr(AttentionTunable, "trial", trial)
    if isinstance(error, KeyboardInterrupt):
        assert tunedops("tune", CALLS, status=130).err == "tunedops: interrupted\n"
    else:
        assert "OutOfMemoryError: no room" in tunedops("tune", CALLS, status=1).out


@pytest.mark.filterwarnings("ignore:.*cannot save winners")
def test_a_winner_that_cannot_be_saved_is_an_error(tunedops):
    assert "cannot save winners" in tunedops.fails("tune", CALLS, "--cache-dir", CALLS / "cache")


def test_a_terminal_gets_a_progress_bar(tunedops, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    assert tunedops("tune", "--model", "wan-vae").err == ""
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    tunedops("tune", "--model", "flux-vae", "sdxl-vae", "--op", "flash_attn")
    assert "0/2" in terminal.getvalue()


def test_a_mistake_is_one_line_before_any_search(tunedops, tmp_path, root, monkeypatch):
    (tmp_path / "newer.json").write_bytes(edited(CALLS, "format", value=2))
    assert "nothing to tune" in tunedops.fails("tune")
    assert "unknown model 'flux3'; the models are" in tunedops.fails("tune", CALLS, "--model", "flux3")
    assert "no op named 'sdpa'; the calls' ops are flash_attn" in tunedops.fails("tune", CALLS, "--op", "sdpa")
    (tmp_path / "other.json").write_bytes(calls.encode([calls.RecordedCall("later_op", ())]))
    assert "nothing to tune for flash_attn" in tunedops.fails("tune", tmp_path / "other.json", "--op", "flash_attn")
    assert "absent: No such file" in tunedops.fails("tune", CALLS, tmp_path / "absent")
    assert "not 'torch_tunedops winners'" in tunedops.fails("tune", CALLS, WINNERS)
    assert "upgrade torch_tunedops" in tunedops.fails("tune", CALLS, tmp_path / "newer.json")
    monkeypatch.setattr(detection, "_INTERPRETING", False)
    monkeypatch.setattr(tune, "devices", lambda: [torch.device("cpu")])
    assert "no GPU was found" in tunedops.fails("tune", CALLS)
    assert not root.exists()
