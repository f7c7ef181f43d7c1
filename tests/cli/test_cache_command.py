import io
import json
import os
import shutil
import sys
from dataclasses import replace

import pytest
import torch

from tests.tuning.samples import CALLS, RESAVED, WINNERS, edited, snapshot
from tests.tuning.test_cache import SAMPLE_CACHE, SAMPLE_ENTRY, SAMPLE_IDENTITY
from torch_tunedops import workloads
from torch_tunedops.autotune.task import CHECKS
from torch_tunedops.library import registry
from torch_tunedops.tuning import cache, inventory, transfer


def save(path, data):
    path.write_bytes(data)
    return path


def test_an_export_of_format_1_opens_and_is_written_the_same_way(tunedops, root):
    assert "3 added" in tunedops("cache", "import", WINNERS).out
    assert cache.read(root, SAMPLE_IDENTITY) == SAMPLE_ENTRY
    assert tunedops("cache", "export", "-").out == WINNERS.read_text()


@pytest.mark.parametrize("way", RESAVED)
def test_a_resaved_export_opens_from_a_file_or_standard_input(tunedops, tmp_path, monkeypatch, way):
    data = RESAVED[way](WINNERS.read_text())
    assert "3 added" in tunedops("cache", "import", save(tmp_path / "w.json", data)).out
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert "3 already there" in tunedops("cache", "import", "-").out
    assert tunedops("cache", "export", "-").out == WINNERS.read_text()


def test_winners_move_between_folders(tunedops, tmp_path, root):
    tunedops("cache", "--cache-dir", SAMPLE_CACHE, "export", tmp_path / "w.json")
    out = tunedops("cache", "import", tmp_path / "w.json", "--cache-dir", tmp_path / "other").out
    assert inventory.scan(tmp_path / "other").entries == [(SAMPLE_IDENTITY, SAMPLE_ENTRY)]
    assert "1 entry will not serve here" in out
    assert not root.exists()


def test_an_empty_cache_lists_as_empty_and_overwrites_no_export(tunedops, tmp_path, root):
    assert "no entries" in tunedops("cache", "list").out
    assert json.loads(tunedops("cache", "list", "--json").out) == []
    assert "Removed 0 entries" in tunedops("cache", "clear").out
    assert "no entries" in tunedops.fails("cache", "export", save(tmp_path / "w.json", b"earlier"))
    assert snapshot(tmp_path) == {tmp_path / "w.json": b"earlier"}


def test_list_shows_each_gain_and_whose_it_is(tunedops):
    tunedops("cache", "import", WINNERS)
    ours, theirs, users = tunedops("cache", "list").out.splitlines()[2:]
    assert "1.25x over PyTorch" in ours and "kernel(block=64" in ours and "length=4096" in ours
    assert "PyTorch wins, 1.20x over ours" in theirs and "PyTorch's own kernel" in theirs and " 10.0 " in theirs
    assert "1.50x over untuned" in users
    listed = json.loads(tunedops("cache", "list", "--json").out)
    assert [row["speedup_over_pytorch"] for row in listed] == [1.255, 10 / 12, None]
    assert [row["speedup_over_untuned"] for row in listed] == [1.1, None, 1.5]


@pytest.mark.parametrize(
    ("change", "differs", "status"),
    [
        ({}, [], "| usable |"),
        ({"op": "user.kernel", "fingerprint": f"{CHECKS}0123"}, [], "usable if its source is unchanged"),
        ({"op": "user.kernel", "fingerprint": "0123"}, ["code"], "outdated"),
        ({"gpu": "Another"}, ["gpu"], "other GPU (Another"),
        ({"gpu": ""}, ["gpu"], "other GPU"),
        ({"processors": 1}, ["gpu"], "1 processors"),
        ({"torch": f"{torch.__version__}.other"}, ["torch"], "other torch"),
        ({"triton": "0.1"}, ["triton"], "other Triton (0.1)"),
        ({"fingerprint": "old"}, ["code"], "outdated"),
        ({"conditions": ()}, ["code"], "outdated"),
    ],
)
def test_an_entry_that_cannot_serve_here_is_imported_and_marked(tunedops, tmp_path, device, change, differs, status):
    task = registry.task_for(workloads.load("flux")[0], torch.device(device))
    identity = replace(
        cache.Identity.of("flash_attn", task, registry.dispatcher_for("flash_attn").conditions), **change
    )
    out = tunedops("cache", "import", save(tmp_path / "w.json", transfer.encode([(identity, SAMPLE_ENTRY)]))).out
    assert ("will not serve here" in out) == bool(differs)
    assert status in tunedops("cache", "list").out
    assert [row["differs"] for row in json.loads(tunedops("cache", "list", "--json").out)] == [differs]


@pytest.mark.parametrize(
    ("change", "differs", "status"),
    [({"cudnn": 1}, ["libraries"], "other cudnn (1)"), ({"sdpa": "math"}, [], "usable with sdpa=math")],
)
def test_an_entry_for_other_libraries_or_switches_is_marked(tunedops, root, device, change, differs, status):
    task = registry.task_for(workloads.load("flux")[0], torch.device(device))
    identity = cache.Identity.of("flash_attn", task, registry.dispatcher_for("flash_attn").conditions)
    cache.write(root, replace(identity, conditions=tuple((dict(identity.conditions) | change).items())), SAMPLE_ENTRY)
    assert status in tunedops("cache", "list").out
    assert [row["differs"] for row in json.loads(tunedops("cache", "list", "--json").out)] == [differs]


@pytest.mark.parametrize("op", sorted({op.name for op in registry.OPS}))
def test_an_entry_of_any_op_is_known_to_be_outdated(tunedops, root, device, op):
    task = registry.task_for(workloads.load("flux")[0], torch.device(device))
    cache.write(root, replace(cache.Identity.of(op, task), fingerprint="old"), SAMPLE_ENTRY)
    assert "outdated" in tunedops("cache", "list").out


def test_list_and_export_name_a_damaged_file_and_go_on(tunedops, root):
    tunedops("cache", "import", WINNERS)
    path = cache.entry_path(root, SAMPLE_IDENTITY)
    shutil.copy(path, path.with_stem("0" * 32))
    os.mkfifo(path.with_stem("1" * 32))
    path.write_text("{")
    listing = tunedops("cache", "list", "--json")
    assert len(json.loads(listing.out)) == len(transfer.decode(tunedops("cache", "export", "-").out.encode())) == 2
    assert all(cause in listing.err for cause in ("does not match", "not a regular file", "not valid JSON"))


def test_list_survives_odd_values_and_prints_no_escape_code(tunedops, root):
    for value in ("\x1b[2J\n\ud800", 3):
        cache.write(root, replace(SAMPLE_IDENTITY, key=(("a", value),)), replace(SAMPLE_ENTRY, microseconds=0))
    out = tunedops("cache", "list").out
    assert len(out.splitlines()) == 4 and r"a=\x1b[2J\n\ud800" in out


def test_list_works_on_an_ascii_terminal(tunedops, root, monkeypatch):
    cache.write(root, replace(SAMPLE_IDENTITY, op="größe"), SAMPLE_ENTRY)
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    tunedops("cache", "list")
    assert rb"gr\xf6\xdfe" in terminal.buffer.getvalue()


@pytest.mark.parametrize(
    ("present", "incoming", "replaces"),
    [("quick", "quick", True), ("quick", "max", True), ("max", "max", True), ("max", "quick", False)],
)
@pytest.mark.parametrize("where", ["cache", "same file"])
def test_only_a_less_thorough_entry_is_turned_away(tunedops, tmp_path, root, present, incoming, replaces, where):
    old, new = replace(SAMPLE_ENTRY, tune=present), replace(SAMPLE_ENTRY, tune=incoming, microseconds=1.0)
    if where == "cache":
        cache.write(root, SAMPLE_IDENTITY, old)
    data = transfer.encode((SAMPLE_IDENTITY, entry) for entry in ([new] if where == "cache" else [old, new]))
    tunedops("cache", "import", save(tmp_path / "w.json", data))
    assert cache.read(root, SAMPLE_IDENTITY) == (new if replaces else old)


def last_entry(*path, value):
    return edited(WINNERS, "entries", 2, *path, value=value)


BAD_FILES = {
    "the file is empty": b" \n",
    "not valid JSON at line 3": WINNERS.read_bytes()[:700],
    "not UTF-8 or UTF-16": b"\x80\x04\x95pickle",
    "nested too deeply": b"[" * 500_000,
    "expected an object": b"[]",
    "'format' appears twice": WINNERS.read_bytes().replace(b'"format": 1,', b'"format": 1, "format": 1,'),
    "must be 'torch_tunedops winners', not 'torch_tunedops calls'": CALLS.read_bytes(),
    "format 2, but this release reads 1; upgrade": edited(WINNERS, "format", value=2),
    "'entries' must be a list": edited(WINNERS, "entries", value={}),
    "entry 3: expected an object": last_entry(value=None),
    "entry 3: 'tune' is missing": last_entry("tune", value=...),
    "entry 3: 'microseconds' must be a time, not nan": last_entry("microseconds", value=float("nan")),
    "entry 3: config: 'num_warps' must be": last_entry("config", "num_warps", value=[8]),
    "entry 3: identity: 'op' must be a line of text": last_entry("identity", "op", value="a\0b"),
    "no space around it, not ' sample '": last_entry("identity", "op", value=" sample "),
    "entry 3: identity: 'processors' must be": last_entry("identity", "processors", value="132"),
    "entry 3: too large: the limit is 64 KiB": last_entry("identity", "gpu", value="x" * 70_000),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause_and_nothing_is_imported(tunedops, tmp_path, root, cause):
    message = tunedops.fails("cache", "import", WINNERS, save(tmp_path / "bad.json", BAD_FILES[cause]))
    assert "bad.json: " in message and cause in message
    assert not root.exists()


def test_what_is_not_a_small_file_is_refused_unread(tunedops, tmp_path, monkeypatch):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**36)
    os.mkfifo(tmp_path / "pipe")
    causes = {"huge": "limit is 16 MiB", "pipe": "not a regular file", "absent": "No such file", ".": "Is a directory"}
    for name, cause in causes.items():
        assert cause in tunedops.fails("cache", "import", tmp_path / name)
    with open(tmp_path / "huge") as endless:
        monkeypatch.setattr(sys, "stdin", endless)
        assert "standard input: too large" in tunedops.fails("cache", "import", "-")


@pytest.mark.parametrize("name", ["../../escape", "{outside}/escape", "..", ".", "..\\escape", "é" * 300])
def test_no_op_name_leads_out_of_the_cache(tunedops, tmp_path, root, name):
    name = name.format(outside=tmp_path)
    file = save(tmp_path / "w.json", last_entry("identity", "op", value=name))
    tunedops("cache", "import", file)
    assert {path.parents[1] for path in snapshot(tmp_path) if path != file} == {root / "v1"}
    assert name in {identity.op for identity, _ in inventory.scan(root).entries}


@pytest.mark.parametrize("link", ["v1", "v1/user_softmax"])
def test_an_import_does_not_follow_a_linked_folder(tunedops, tmp_path, root, link):
    (tmp_path / "outside").mkdir()
    (root / link).parent.mkdir(parents=True)
    (root / link).symlink_to(tmp_path / "outside")
    assert "symbolic link" in tunedops.fails("cache", "import", WINNERS)
    assert not snapshot(tmp_path) and not list((tmp_path / "outside").iterdir())


def test_an_import_replaces_a_linked_entry_and_the_cache_itself_may_be_a_link(tunedops, tmp_path, root):
    outside, path = save(tmp_path / "outside", b"precious"), cache.entry_path(root, SAMPLE_IDENTITY)
    path.parent.mkdir(parents=True)
    path.symlink_to(outside)
    (tmp_path / "link").symlink_to(root)
    tunedops("cache", "import", WINNERS, "--cache-dir", tmp_path / "link")
    assert (outside.read_bytes(), cache.read(root, SAMPLE_IDENTITY)) == (b"precious", SAMPLE_ENTRY)


def test_a_folder_in_an_entrys_place_stops_the_whole_import(tunedops, root):
    cache.entry_path(root, transfer.decode(WINNERS.read_bytes())[-1][0]).mkdir(parents=True)
    assert "a folder is in an entry's place" in tunedops.fails("cache", "import", WINNERS)
    assert not snapshot(root)


def test_clear_removes_only_our_files(tunedops, tmp_path, root):
    shutil.copytree(SAMPLE_CACHE, tmp_path / "outside")
    hashed = "a" * 32
    for name in ["notes.json", "v1/a.json", "v1/sample/b.json", f"v1/other/{hashed}.json", f"v2/op/{hashed}.json"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text('{"theirs": true}')
    (root / "v1/linked").symlink_to(tmp_path / "outside/v1/sample")
    (root / f"v1/sample/{hashed}.lock").touch()
    before = snapshot(tmp_path)
    tunedops("cache", "import", WINNERS)
    (root / f"v1/sample/{hashed}.json").write_text("{ torn")
    (root / f"v1/sample/{hashed}.{hashed}.tmp").write_text("{ abandoned")
    os.truncate(cache.entry_path(root, SAMPLE_IDENTITY), 60)
    assert "Removed 4 entries" in tunedops("cache", "clear").out
    assert snapshot(tmp_path) == before


def test_a_bad_destination_or_setting_is_one_line(tunedops, tmp_path, monkeypatch):
    tunedops("cache", "import", WINNERS)
    assert "cannot write" in tunedops.fails("cache", "export", tmp_path / "absent" / "w.json")
    assert "not a folder" in tunedops.fails("cache", "list", "--cache-dir", WINNERS)
    assert "cache_dir must be" in tunedops.fails("cache", "clear", "--cache-dir", "")
    monkeypatch.setenv("TUNEDOPS_TUNE", "fast")
    assert "TUNEDOPS_TUNE must be one of" in tunedops.fails("cache", "list")
