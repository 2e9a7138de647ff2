"""Training and evaluation on a real Ray, when nothing dies."""

import collections
import dataclasses
import functools
import itertools
import os
import pickle
import signal
import time
from pathlib import Path

import fake_dynamics
import fake_experts
import fake_league_games
import gymnasium
import numpy as np
import pytest
import ray
from fake_envs import Match
from fake_failing_env import Unruly, eventually, players, tell, witness
from helpers import as_json, assert_same_run, flat_weights

import randori

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("nodes")]


def test_three_workers_count_every_step_and_episode_once(trainer, tmp_path):
    changes, seen, results = {}, [], []
    training = trainer(
        Unruly,
        {"envs": 1, "rollout": 200, "batch": 128},
        workers=3,
        cluster={"worker_gpus": 0.25},
        env_args={"folder": tmp_path},
        metrics=witness,
        callback=lambda control: control.set(**changes),
    )

    def steps(**settings_for_the_next):
        changes.update(settings_for_the_next)
        before = training.result["steps"]
        results.append(training.train())
        seen.extend(training.read_records())
        return results[-1]["steps"] - before

    assert steps(batch=900) == 600
    assert list(collections.Counter(pid for pid, _, _ in seen).values()) == [200] * 3
    assert steps(envs=2) == 1000
    assert steps(envs=1, batch=128, straggler_seconds=0) == 1200
    assert [(r["policy_lag_max"], r["healthy_workers"]) for r in results] == [(0, 3)] * 3
    eventually(lambda: ray.available_resources()["GPU"] == 0.25)
    assert [steps(), steps(), steps(straggler_seconds=None)] == [200] * 3
    steps(straggler_seconds=0.3)  # It waits for all, so the slowest fragment has now come too.
    assert max(result["policy_lag_max"] for result in results) > 0

    late = players(tmp_path)[0]
    tell(tmp_path, late, "hang")
    known = len(seen)
    assert steps(straggler_seconds=None) in (200, 400)
    assert late not in {pid for pid, _, _ in seen[known:]}
    tell(tmp_path, late, "")
    known = len(seen)
    assert steps() == 600
    assert sum(ended for pid, _, ended in seen[known:] if pid == late) == 40
    assert (results[-1]["policy_lag_max"], results[-1]["new_episodes"]) == (1, 120)

    assert (len(seen), sum(ended for _, _, ended in seen)) == (
        training.result["steps"],
        training.result["episodes"],
    )
    shown = np.array([observation for _, observation, _ in seen])
    assert len({tuple(episode) for episode in shown.reshape(-1, 5)}) == len(shown) // 5
    moments = training.agent.state()["observation_moments"]
    assert moments["count"] == len(shown)
    assert [*moments["mean"], *moments["variance"]] == pytest.approx([shown.mean(), shown.var()])

    workers = players(tmp_path)
    training.close()
    assert sorted(int(path.stem) for path in tmp_path.glob("*.closed")) == workers
    eventually(lambda: not players(tmp_path))


def test_one_worker_gives_the_same_run_as_none_through_stages(trainer):
    stages = [
        {"until_steps": 500, "env_args": {"length": 3}},
        {"until_steps": 1000, "env_args": {"length": 5}},
        {"envs": 4},
    ]
    for workers in (0, 1):
        trainer("corridor", {"stages": stages}, workers=workers, out=f"{workers}").fit(1500)
    alone, placed = (randori.load(run).state()["weights"] for run in "01")
    assert all(np.array_equal(alone[name], placed[name]) for name in alone)


def test_central_inference_and_a_resume_change_no_bit_with_memory_masks_and_two_policies(trainer):
    config = {"memory": "lstm", "memory_size": 8, "frames": 2, "policies": "separate", "batch": 700}
    config |= {"eval_opponent": None}
    with trainer("tictactoe", config, workers=2, out="whole") as whole:
        whole.fit(iterations=6)
    with trainer("tictactoe", config, workers=2, cluster={"inference": "cpu"}, out="split") as half:
        half.fit(iterations=3)
    with randori.Trainer.resume("split", cluster={"inference": None}) as rest:
        assert rest.fit(iterations=6)["healthy_workers"] == 2
    assert_same_run("whole", "split")


def test_a_team_on_one_worker_with_central_inference_is_the_same_as_on_none(trainer):
    config = {"envs": 8, "replay_fill": 100, "memory_size": 8, "schedule_steps": 2000}
    placed = {"workers": 1, "cluster": {"inference": "cpu"}}
    agents = []
    for options in ({}, placed):
        with trainer("skirmish", config, "qmix", opponent="expert", **options) as training:
            assert training.fit(800)["updates"]
            agents.append(flat_weights(training.agent))
    assert np.array_equal(*agents)


def test_impala_learns_from_stale_fragments_and_is_held_back_by_its_queue(trainer):
    options = {"workers": 2, "cluster": {"metrics_workers": [1]}}
    training, results = (
        trainer(Match, {"queue": 3, "lr": 0.01, "window": 0}, "impala", **options),
        [],
    )
    training.fit(15_000, progress=results.append)

    def train_until(condition, pause=0):
        def met():
            time.sleep(pause)
            results.append(training.train())
            return condition(results[-1])

        eventually(met)

    # The order of the fragments is not repeatable, so the policy may dip or settle for two cues of
    # the three. Chance is a third, and 0.55 is seven standard errors above it.
    train_until(lambda _: sum((result["return_mean"] or 0) > 0.55 for result in results) >= 10)
    train_until(lambda result: result["window_episodes"] == 0)
    train_until(lambda result: result["queue_depth"] == 3 and result["policy_lag"] > 1, pause=0.1)
    assert {result["queue_depth"] for result in results} <= {0, 1, 2, 3}
    # Each step is an episode. All are counted, and only the chosen worker's are described.
    assert {(r["new_episodes"], r["window_episodes"]) for r in results} == {(256, 0), (256, 256)}


def test_evaluation_does_not_depend_on_the_workers(trainer, tmp_path):
    gymnasium.register("OnlyHere-v0", Unruly, kwargs={"folder": tmp_path})
    agent = trainer("OnlyHere-v0", {"lr": 0.01})
    agent.fit(iterations=2)
    options = {"episodes": 300, "metrics": witness}
    alone = randori.evaluate("OnlyHere-v0", agent.agent, **options)
    (tmp_path / "someone.dies").touch()
    shared = randori.evaluate("OnlyHere-v0", agent.agent, workers=2, **options)
    assert not (tmp_path / "someone.dies").exists()
    assert shared.metrics == pytest.approx(alone.metrics)
    assert sorted(each[1:] for each in shared.records) == sorted(each[1:] for each in alone.records)
    assert os.getpid() not in {pid for pid, _, _ in shared.records}
    blank = {"metrics": {}, "records": [], "info": {}}
    assert dataclasses.replace(shared, **blank) == dataclasses.replace(alone, **blank)


def test_an_arena_does_not_depend_on_the_workers(nodes):
    Path("mine.py").write_text(
        "def first(legal): return legal[0]\ndef last(legal): return legal[-1]"
    )
    line = "arena tictactoe mine.py:first mine.py:last greedy:mcts:20 random --games 230"
    alone = as_json(line)
    assert {pair["opening"] > 0 for pair in alone["pairs"]} == {True, False}
    assert as_json(f"{line} --workers 2 --address {nodes.address}") == alone


def test_a_request_that_the_cluster_cannot_meet_is_an_error_and_leaves_no_run(trainer):
    with pytest.raises(randori.UsageError, match=r"resources for 0 of 2 workers.*5 of its 4 CPUs"):
        trainer(workers=2, cluster={"worker_cpus": 5, "wait_seconds": 0.5})
    assert not Path("run-0").exists()


@pytest.mark.parametrize(("where", "queue"), [("batches", 2), ("games", None)])
def test_a_worker_reanalyses_and_the_ratio_of_updates_holds(where, queue, trainer):
    config = {"envs": 8, "simulations": 4, "replay_fill": 50, "updates_per_step": 1 / 16}
    config |= {"reanalyse_share": 0.5, "reanalyse_on": where, "minibatch": 16, "queue": queue}
    training = trainer("tictactoe", config | {"eval_opponent": None}, "muzero", workers=1)
    results = [training.train() for _ in range(20)]
    assert [r["updates"] for r in results] == [r["steps"] // 16 for r in results]
    assert np.mean([r["researched_share"] for r in results[10:]]) == pytest.approx(0.5, abs=0.2)
    assert (np.mean([r["served_share"] for r in results[10:]]) > 0.5) == (where == "batches")


def test_every_model_is_used_and_two_workers_are_sent_them_with_the_policy(trainer):
    config = {"rollout": 50, "replay_fill": 100, "ensemble": 3, "model_updates": 20}
    config |= {"meta_steps": 1, "epochs": 1, "horizon": 4, "reward_function": fake_dynamics.cost}
    training = trainer(fake_dynamics.PointMass, config, "mbmpo", workers=2)
    training.train()
    auxiliary_state, result = training.agent.auxiliary_state, training.train()
    sent = pickle.loads(ray.get(training._loop.setup.source._weights))
    assert (sent["aid"]["models"] == auxiliary_state["models"]).all()
    assert sent["aid"]["amounts"]["count"] == sent["observation_moments"]["count"] == 100
    assert (result["steps"], result["replay_steps"], len(result["models"])) == (200, 200, 3)
    assert result["imagined_steps"] == (2 + 1 + 2) * 3 * 48 * 4


LEAGUE = {"envs": 16, "turn_steps": 256, "freeze_steps": 256, "eval_opponent": None}


def test_a_leagues_learners_work_side_by_side_and_outlive_a_kill(trainer):
    def stamp(transition):
        if transition.copy == 0:
            transition.log((os.getpid(), time.time()))
            time.sleep(0.002)

    Path("mine.py").write_text("def first(legal): return legal[0]")
    config = LEAGUE | {"outsiders": "mine.py:first", "spare_share": 0}
    options = {"workers": 2, "cluster": {"learners": 2}, "league": True, "metrics": stamp}
    training, turns = trainer("tictactoe", config, **options), []

    def play(count):
        for _ in range(count):
            result = training.train()
            pids, times = zip(*training.read_records(), strict=True)
            turns.append((result["turn"], pids[0], min(times), max(times)))
        return result

    def together():
        return [(a, b) for a, b in itertools.permutations(turns, 2) if a[2] < b[2] < a[3]]

    eventually(lambda: play(20)["healthy_workers"] == 2 and together())
    assert all(a[0] != b[0] and a[1] != b[1] for a, b in together())
    os.kill(turns[-1][1], signal.SIGKILL)
    eventually(lambda: play(5)["worker_restarts"])
    result = play(5)
    assert (result["worker_restarts"], result["steps"]) == (1, len(turns) * 256)
    assert sum(each["steps"] for each in result["lineages"].values()) == result["steps"]
    training.close()
    with randori.Trainer.resume(training.run, workers=0) as alone:
        assert alone.fit(iterations=len(turns) + 3)["members"] >= result["members"]


def test_a_leagues_long_games_count_even_where_workers_play_ahead(trainer):
    game, placed = (
        functools.partial(fake_league_games.Duel, 0.5),
        {"workers": 2, "cluster": {"learners": 1}},
    )
    wins, _, losses = fake_league_games.against_the_script(
        trainer, game, 16, {"queue": 2}, **placed
    )
    assert wins / (wins + losses) == pytest.approx(0.5, abs=0.09)


def test_a_league_on_one_worker_with_a_served_teacher_is_the_same_as_on_none(trainer):
    trainer("tictactoe", {"memory": "gru", "memory_size": 4}, out="teacher").fit(iterations=1)
    config = LEAGUE | {"lineages.main.teacher": "teacher"}
    placed = {"workers": 1, "cluster": {"inference": "cpu"}}
    for out, options in {"alone": {}, "placed": placed}.items():
        with trainer("tictactoe", config, league=True, out=out, **options) as training:
            training.fit(iterations=10)
    assert as_json("standings alone") == as_json("standings placed")
    assert np.array_equal(*(flat_weights(randori.load(run)) for run in ("alone", "placed")))


def test_workers_extract_the_same_frames_even_if_one_dies(tmp_path):
    randori.record("tictactoe", "random", episodes=2200, out="games.csv")
    Path("games.csv").write_text(Path("games.csv").read_text() + "4 4\n")

    def fatal_once(frame, marker=tmp_path / "died", parent=os.getpid()):  # noqa: B008
        if os.getpid() != parent and frame.step == 8 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return fake_experts.late_only(frame)

    for workers in (0, 2):
        config = {"transform": fatal_once}
        done = randori.extract("tictactoe", "games.csv", config, out=f"{workers}", workers=workers)
        assert done.skipped == 1
    assert (tmp_path / "died").exists()
    assert Path("0/frames.json").read_bytes() == Path("2/frames.json").read_bytes()
