import csv
import json
import shlex
import shutil
from pathlib import Path

import fake_games
import pytest
from helpers import as_json, run
from PIL import Image

PASTIMES = shlex.quote(str(fake_games.FILE))


@pytest.fixture
def runs(trainer):
    for number, lr in [(1, 0.001), (2, 0.001), (10, 0.01)]:
        config = {"lr": lr, "checkpoint_seconds": 0, "envs": 2}
        with trainer("cartpole", config, out=f"runs/r{number}", seed=number) as training:
            training.fit(iterations=2)


def names(line):
    return [each["player"] for each in as_json(f"eval cartpole {line} --episodes 5")["results"]]


def test_folders_globs_and_checkpoints_are_expanded_in_order(runs):
    every = ["runs/r1", "runs/r2", "runs/r10"]
    assert names("runs") == names("'runs/r*' runs/r2") == names("'**/*'") == every
    assert names("'runs/r?#best' random") == ["runs/r1#best", "runs/r2#best", "random"]
    checkpoints = [f"runs/r1/checkpoints/0000000{n}" for n in (1, 2)]
    assert names("runs/r1#all") == names("runs/r1/checkpoints") == checkpoints
    assert names("greedy:runs") == [f"greedy:{each}" for each in every]


@pytest.mark.slow
def test_only_like_runs_with_different_seeds_are_summed_up(runs):
    found = as_json("eval cartpole runs random")
    (group,) = found["groups"]
    mean = (found["results"][0]["return_mean"] + found["results"][1]["return_mean"]) / 2
    players = ["runs/r1", "runs/r2"]
    assert group == {"runs": 2, "iqm": pytest.approx(mean), "iqm_ci95": None, "players": players}
    assert found["across_runs"] is None
    del group["players"]
    for given in ("'runs/r?' random", "'runs/r?#all'"):
        assert as_json(f"eval cartpole {given}")["across_runs"] == group
    assert as_json("eval cartpole runs/r2")["results"] == found["results"][1:2]
    assert "Interquartile mean of 2 runs like runs/r1" in run("eval cartpole runs").stdout
    shutil.copytree("runs/r1", "copy")
    for unlike in ("copy", "greedy:runs/r2", "runs/r2#best", "runs/r2/checkpoints/00000001"):
        assert as_json(f"eval cartpole runs/r1 {unlike} --episodes 2")["groups"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_filters_runs_by_their_settings(runs, encoding):
    Path("jobs").mkdir()
    job = 'players = ["../runs", "random"]\r\nepisodes = 3\r\n'
    job += "[where]\r\nlr = 0.001\r\nseed = [2, 10]\r\nhidden = [16]"
    Path("jobs/job.toml").write_bytes(job.encode(encoding))
    results = as_json("eval cartpole jobs/job.toml")["results"]
    assert [(each["player"], each["episodes"]) for each in results] == [
        ("jobs/../runs/r2", 3),
        ("random", 3),
    ]
    assert as_json("eval cartpole jobs/job.toml --episodes 4")["results"][0]["episodes"] == 4


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("episodes = 3", "must list its players"),
        ('players = "runs"\nepisode = 3', "Did you mean 'episodes'"),
        ('players = "runs"\n[where]\nlearning = 1', "Unknown setting in job.toml"),
        ('players = "runs"\n[where]\nlr = 5', "The runs have: lr = 0.001, 0.01"),
        ('players = "none/*"', "no run in"),
        ('players = "runs"\nepisodes = "many"', "`episodes` must be"),
        ('players = "runs"\nopponent = "runs"', "Name just one"),
    ],
)
def test_a_mistake_in_a_job_is_named(runs, job, message):
    Path("job.toml").write_text(job)
    done = run("eval cartpole job.toml")
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_broken_run_is_reported_and_the_rest_go_on(runs, trainer):
    for file in Path("runs/r2").rglob("agent.json"):
        file.write_text("{")
    trainer("pendulum", out="runs/other").fit(iterations=1)
    shutil.copytree("runs/r1", "=cmd()")
    done = run("eval cartpole runs =cmd() absent --episodes 4 --json --out sub/all.csv")
    found = json.loads(done.stdout)
    assert done.exit_code == 1
    assert [each["player"] for each in found["results"]] == ["runs/r1", "runs/r10", "=cmd()"]
    assert [each["player"] for each in found["failures"]] == ["runs/other", "runs/r2", "absent"]
    assert "3 of 6 players failed" in done.stderr
    with Path("sub/all.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert float(rows[0]["return_mean"]) == found["results"][0]["return_mean"]
    assert rows[2]["player"] == "'=cmd()"
    assert "damaged" in rows[4]["error"]
    run("eval cartpole runs =cmd() absent --episodes 4 --out all.json")
    assert json.loads(Path("all.json").read_text()) == found


def test_eval_against_an_opponent_rotates_the_seats():
    (found,) = as_json(
        f"eval connect4 {PASTIMES}:lowest --opponent {PASTIMES}:highest --episodes 5"
    )["results"]
    assert (found["returns"], found["seat_returns"]) == ([1, -1, 1, -1, 1], [1, -1])
    assert (found["wins"], found["draws"], found["losses"]) == (3, 0, 2)
    assert "Give --opponent" in run("eval connect4 random").stderr


def test_arena_prints_seats_and_no_bound_where_the_games_give_none():
    found = as_json("arena connect4 mcts:500 random --games 10")
    assert {k: found["pairs"][0][k] for k in ("a", "b", "wins", "draws", "losses")} == {
        "a": "mcts:500",
        "b": "random",
        "wins": 10,
        "draws": 0,
        "losses": 0,
    }
    best = found["ratings"][0]
    assert 0 < best["elo_ci95"][0] < best["elo"] < 1000
    assert (best["elo_ci95"][1], found["ratings"][1]["elo_ci95"][0]) == (None, None)
    text = run("arena connect4 mcts:500 random --games 10").stdout
    assert all(part in text for part in ("0: 5-0-0  1: 5-0-0", "or more", "or less"))


def test_exploit_says_whether_it_is_exact():
    assert "0.458333, exact" in run("exploit openspiel:kuhn_poker random").stdout
    assert as_json("exploit rps expert")["exact"] is True


def test_a_response_that_is_weaker_than_the_player_is_inconclusive():
    line = "exploit connect4 mcts:50 --steps 1 --games 20 --set rollout=4"
    found = as_json(line)
    assert found["inconclusive"] is True
    assert (found["exploitability"], found["exploitability_ci95"]) == (None, None)
    assert "inconclusive" in run(line).stdout


def analysed(line, text):
    Path("lines.txt").write_bytes(text.encode())
    done = run(f"analyse {line} --positions lines.txt --json")
    return [json.loads(each) for each in done.stdout.splitlines()] if done.exit_code == 0 else done


def test_analyse_gives_a_line_for_each_position():
    start, win, block = analysed(
        "tictactoe expert", "\ufeff-\r\n\r\n# A win.\r\n0 3 1 4\r\n0\t4  1 # A block."
    )
    assert (start["probabilities"], start["value"]) == ([pytest.approx(1 / 9)] * 9, 0)
    assert (win["action"], win["value"], win["line"], win["probabilities"][2]) == (2, 1, 4, 1)
    assert (block["action"], block["seat"]) == (2, 1)
    assert analysed("openspiel:kuhn_poker random", "2 0 1")[0]["value"] is None


def test_analyse_gives_an_agent_the_memory_of_the_line_even_without_rules(trainer):
    env = "pettingzoo:classic/tictactoe-v3"
    training = trainer(env, {"memory": "gru", "envs": 2, "lr": 0.03})
    training.fit(iterations=3)
    first, second = analysed(f"{env} {training.run}", "0 4 8 2\n8 4 0 2")
    assert [p > 0 for p in first["probabilities"]] == [
        cell not in (0, 2, 4, 8) for cell in range(9)
    ]
    assert sum(first["probabilities"]) == pytest.approx(1)
    assert first["value"] != second["value"]


@pytest.mark.parametrize(
    ("env", "text", "message"),
    [
        ("tictactoe", "-\n\n4 4", "Line 3: action number 2, 4, is illegal"),
        ("tictactoe", "0\n1.2", "Line 2: '1.2' is not an action"),
        ("tictactoe", "0 3 1 4 2", "Line 1: the game is over, so"),
        ("tictactoe", "0 3 1 4 2 5", "over before action number 6"),
        ("connect4", "7", "Line 1: action number 1, 7"),
        ("openspiel:kuhn_poker", "0", "chance moves next"),
        ("tictactoe", "# Nothing.", "no positions"),
        ("pendulum", "-", "must be Discrete"),
    ],
)
def test_a_bad_line_is_named_before_any_is_analysed(env, text, message):
    done = analysed(f"{env} random", text)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_play_draws_the_board_shows_probabilities_and_asks_again():
    done = run(f"play tictactoe {PASTIMES}:lowest", typed="4\nfour\n\n0\n9\n1.5\n2\n 6 \n")
    assert done.exit_code == 0
    assert done.stdout.count("is not a legal move") == 5
    assert (
        "probabilities  rock: 50%  paper: 25%  scissors: 25%"
        in run(f"play rps {PASTIMES}:rock_heavy", "0\n").stdout
    )
    assert "1: 12%  2: 12%" in run("play tictactoe minimax:1", "0\n").stdout
    assert done.stdout.endswith("O O X\n3 X 5\nX 7 8\nYou win. Returns: 1, -1\n")


def test_play_takes_names_rotates_seats_and_can_be_left():
    done = run(f"play rps {PASTIMES}:lowest --games 3", typed="Paper\n0\nscissors\n")
    assert done.stdout.index("Your move") < done.stdout.index("plays 0 rock")
    assert "Your move in seat 1" in done.stdout
    assert "You won 1, drew 1 and lost 1." in done.stdout
    for typed in ("q\n", ""):
        assert run("play connect4 random --seat 1", typed=typed).stdout.endswith(
            "You left the game.\n"
        )


def test_play_keeps_the_opponents_card_and_thoughts_hidden_until_the_end():
    shown = run("play openspiel:kuhn_poker random --seat 1 --seed 1", typed="1\n").stdout
    before, after = shown.split("Your move")
    assert len(before.split("\n")[-2]) == 2  # Its own card, and the other's action.
    assert "probabilities" not in before
    assert "probabilities" in after


def test_a_person_can_enter_an_arena_and_standard_output_stays_json():
    done = run(f"arena rps human {PASTIMES}:lowest --games 2 --json", typed="1\n1\n")
    assert json.loads(done.stdout)["pairs"][0]["wins"] == 2


def test_render_shows_text_or_pictures_and_video_shows_the_last_position():
    shown = run(f"eval {PASTIMES}:Nim {PASTIMES}:highest --episodes 1 --render").stderr
    assert [line for line in shown.splitlines() if "stones" in line] == [
        f"stones: {n}" for n in (10, 7, 4, 1, 0)
    ]
    assert "@" in run("eval corridor expert --episodes 1 --render").stderr
    assert (
        "Returns: "
        in run("arena pettingzoo:classic/tictactoe-v3 random random --games 1 --render").stderr
    )
    assert run(f"eval tictactoe {PASTIMES}:lowest --video a.gif").exit_code == 0
    assert Image.open("a.gif").n_frames == 8


@pytest.mark.slow
def test_progress_shows_strength_and_check_shows_seats():
    assert "against random: " in run("train ppo tictactoe --steps 1 --set eval_steps=1").stderr
    found = as_json(f"check {PASTIMES}:Visitors --steps 60")
    assert (found["seats"], found["seat_returns"], found["problems"]) == (
        ["a", "b", "c"],
        [14, 21, 15],
        [],
    )
    assert "seats [2]: Box" in found["action_space"]
