import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori import UsageError
from randori.storage import files, trees
from randori.storage.checkpoints import CheckpointManager, Rank, is_checkpoint
from randori.storage.metrics_log import MetricsLog

ARRAYS = st.sampled_from(
    [
        np.arange(6.0).reshape(2, 3).T,
        np.zeros((0, 3), bool),
        np.array(-np.inf, np.float32),
        np.uint64([2**64 - 1]),
    ]
)
TREES = st.recursive(
    ARRAYS | st.none() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
)


@pytest.mark.slow
@given(TREES)
def test_a_tree_comes_back_exactly(tree):
    assert repr(trees.decode(*trees.encode({"root": tree}, None), None)) == repr({"root": tree})


def manager_with(scores):
    manager = CheckpointManager(Path("checkpoints"))
    for iteration, score in enumerate(scores, 1):
        manager.write(iteration, {"agent": {"n": np.full(20, iteration)}}, Rank(score=score))
    return manager


def test_the_best_and_the_last_few_are_kept():
    manager = manager_with([None, -1, -5, -4, -9, -7])
    Path("checkpoints/00000007.partial").mkdir()
    manager.prune(2)
    assert sorted(int(path.name) for path in Path("checkpoints").iterdir()) == [2, 5, 6]
    assert manager.read(["agent"]).parts["agent"]["n"][0] == 6
    assert manager.read(["agent"], best=True).parts["agent"]["n"][0] == 2


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["manifest.json", "agent.json", "agent.safetensors"])
@pytest.mark.parametrize(
    "damage", [Path.unlink, flip_a_bit, lambda p: p.write_bytes(b""), lambda p: p.write_text("[]")]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, damage, caplog):
    manager = manager_with([1, 2])
    damage(Path("checkpoints/00000002", name))
    assert manager.read(["agent"]).folder.name == "00000001"
    assert "00000002 is damaged" in caplog.text
    damage(Path("checkpoints/00000001", name))
    with pytest.raises(UsageError, match="Every checkpoint"):
        manager.read(["agent"])


def test_a_newer_format_is_refused_rather_than_passed_over():
    manager = manager_with([1, 2])
    Path("checkpoints/00000002/manifest.json").write_text(
        json.dumps({"format": 2, "new": "layout"})
    )
    with pytest.raises(UsageError, match=r"format 2.*Upgrade"):
        manager.read(["agent"])


@pytest.mark.parametrize("tail", [b"", b'{"iteration": 2}', b'{"itera', b"\0\0\0\n\0"])
@pytest.mark.parametrize("kept", [0, 2, 3])
def test_the_journal_drops_torn_and_later_lines(tail, kept):
    lines = [b'{"iteration": %d}\n' % number for number in range(1, 5)]
    Path("log").write_bytes(b"".join(lines[:3]) + tail)
    journal = MetricsLog(Path("log"), kept)
    journal.append({"iteration": kept + 1})
    journal.close()
    assert Path("log").read_bytes() == b"".join(lines[: kept + 1])


def test_a_reader_that_windows_would_not_disturb_only_delays_a_rename(monkeypatch):
    manager, replace, refusals = (
        CheckpointManager(Path("checkpoints")),
        Path.replace,
        [1],
    )
    for iteration in range(4):
        manager.write(iteration, {"part": {"n": iteration}})

    def refusing(old, new):
        if refusals and refusals.pop():
            raise PermissionError
        return replace(old, new)

    monkeypatch.setattr(Path, "replace", refusing)
    manager.prune(3)
    assert len(manager.newest_first()) == 4
    manager.prune(3)
    assert len(manager.newest_first()) == 3
    refusals += [1, 1]
    monkeypatch.setattr(files, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    files.replace_atomically(Path("run.json"), b"new")
    assert (Path("run.json").read_bytes(), refusals) == (b"new", [])


def test_a_projects_own_manifest_does_not_make_its_folder_a_checkpoint():
    Path("manifest.json").write_text("{}")
    assert not is_checkpoint(Path())
