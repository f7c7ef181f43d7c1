"""A search, an import and `clear` may run at once, and none undoes another's work."""

import os
from dataclasses import replace

import pytest
import torch

from tests.tuning.fake_op import A, B, C
from tests.tuning.test_cache import SAMPLE_ENTRY, SAMPLE_IDENTITY
from torch_tunedops._settings import settings
from torch_tunedops.tuning import cache, inventory, transfer


def saved(cache_dir):
    return [(entry.config, entry.tune) for _, entry in inventory.scan(cache_dir).entries]


@pytest.mark.parametrize(
    ("searching", "imported", "stands"),
    [
        ("quick", (C, "max"), (C, "max")),
        ("quick", (C, "quick"), (C, "quick")),
        ("max", (C, "quick"), (B, "max")),
        ("quick", (A, "max"), (B, "quick")),  # The search finds that this one is wrong.
    ],
)
def test_an_entry_that_is_imported_during_a_search(op, cache_dir, searching, imported, stands):
    identity = cache.Identity.of("fake", op.describe(torch.zeros(8)))
    entry = replace(SAMPLE_ENTRY, config=imported[0], tune=imported[1])
    op.half_written = {A}
    op.hooks["trial"] = lambda: transfer.install(cache_dir, [(identity, entry)])
    with settings(tune=searching):
        assert op.choice()[0] == stands[0]
    assert saved(cache_dir) == [stands]


def before_the_first_rename(monkeypatch, action):
    rename = os.replace

    def interrupted(*paths):
        monkeypatch.setattr(os, "replace", rename)
        action()
        rename(*paths)

    monkeypatch.setattr(cache, "WRITE_TIMEOUT", 0.01)
    monkeypatch.setattr(os, "replace", interrupted)


def test_clear_spares_the_drafts_of_a_running_import(cache_dir, monkeypatch):
    winners = [(replace(SAMPLE_IDENTITY, processors=count), SAMPLE_ENTRY) for count in (1, 2)]
    before_the_first_rename(monkeypatch, lambda: inventory.clear(cache_dir))
    assert transfer.install(cache_dir, winners).added == 2
    assert len(saved(cache_dir)) == 2


def test_clear_spares_the_draft_of_a_running_search(op, cache_dir, monkeypatch):
    before_the_first_rename(monkeypatch, lambda: inventory.clear(cache_dir))
    op()
    assert saved(cache_dir) == [(B, "quick")]


def test_an_import_keeps_a_max_entry_that_arrives_among_its_renames(cache_dir, monkeypatch):
    other, thorough = replace(SAMPLE_IDENTITY, processors=1), replace(SAMPLE_ENTRY, tune="max")
    before_the_first_rename(monkeypatch, lambda: cache.write(cache_dir, other, thorough))
    tally = transfer.install(cache_dir, [(SAMPLE_IDENTITY, SAMPLE_ENTRY), (other, SAMPLE_ENTRY)])
    assert (tally.added, tally.kept, cache.read(cache_dir, other)) == (1, 1, thorough)
