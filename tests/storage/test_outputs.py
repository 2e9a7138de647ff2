"""What a command may replace at the path that it is told to write."""

import shutil
from pathlib import Path

import pytest
from helpers import run

import randori
from randori import RandoriError, UsageError
from randori.storage.outputs import Output

MINE = b"moves,result\n1 2 3,1-0\n"
EVAL = "eval corridor random --episodes 2"


@pytest.mark.parametrize(
    ("line", "name", "replaces_its_own"),
    [
        (f"{EVAL} --out", "games.csv", True),
        (f"{EVAL} --out", "games.json", True),
        ("eval cartpole random --episodes 1 --max-steps 2 --video", "film.gif", True),
        ("eval cartpole random --episodes 1 --max-steps 2 --video", "film.mp4", True),
        ("report run-0 --episodes 0 --out", "index.html", True),
        ("record tictactoe random --episodes 2 --out", "games.csv", False),
        ("record tictactoe random --episodes 2 --out", "dataset", False),
        ("extract tictactoe played.csv --out", "frames", False),
    ],
)
def test_only_a_commands_own_output_is_replaced_unasked(line, name, replaces_its_own, trainer):
    if "run-0" in line:
        trainer().fit(iterations=1)
    randori.record("tictactoe", "random", episodes=2, out="played.csv")
    (path := Path(name)).write_bytes(MINE)
    (neighbour := Path(f"{name}.partial")).write_bytes(MINE)
    before = set(Path().iterdir())
    done = run(f"{line} {name}")
    assert (done.exit_code, done.stdout, path.read_bytes()) == (2, "", MINE)
    assert "--overwrite" in done.stderr
    assert run(f"{line} {name} --overwrite").exit_code == 0
    assert path.is_dir() or path.read_bytes() != MINE
    assert run(f"{line} {name}").exit_code == (0 if replaces_its_own else 2)
    assert run(f"{line} {name} --overwrite").exit_code == 0
    assert (set(Path().iterdir()), neighbour.read_bytes()) == (before, MINE)


@pytest.mark.slow
def test_an_export_replaces_only_an_export(trainer):
    agent = trainer().agent
    Path("model.onnx").write_bytes(MINE)
    with pytest.raises(UsageError, match="overwrite=True"):
        randori.export(agent, "model.onnx")
    randori.export(agent, "model.onnx", overwrite=True)
    with pytest.raises(UsageError, match="plays seats"):  # That is checked after the path.
        randori.export(agent, "model.onnx", seat=9)


def test_results_that_someone_has_added_to_are_theirs():
    run(f"{EVAL} --out results.csv")
    Path("results.csv").write_text(Path("results.csv").read_text().replace("error", "error,notes"))
    assert run(f"{EVAL} --out results.csv").exit_code == 2


def test_not_even_overwrite_deletes_a_folder_of_other_things_or_part_of_a_run(trainer):
    trainer().fit(iterations=1)
    randori.record("tictactoe", "random", episodes=2, out="d")
    Path("d/notes.txt").write_bytes(MINE)
    shutil.copytree("d", "kept")
    for out in ("d", ".", "run-0", "run-0/metrics.jsonl"):
        with pytest.raises(UsageError, match=r"never replaced|part of a run"):
            randori.record("tictactoe", "random", episodes=2, out=out, overwrite=True)
    with pytest.raises(UsageError, match="never replaced"):
        randori.extract("tictactoe", "kept", out="kept", overwrite=True)


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_work():
    output = Output("results.csv", overwrite=False)
    Path("results.csv").write_bytes(MINE)
    with pytest.raises(RandoriError, match="Something else was put"):
        output.write(b"results")
    assert sorted(path.read_bytes() for path in Path().glob("*.csv")) == [MINE, b"results"]
