import pytest

import randori
from randori.storage.run import checkpoints_of


def optimiser_steps(run, name="optimiser"):
    return checkpoints_of(run).read(["trainer"]).parts["trainer"]["learner"][name]["steps"]


def test_a_clone_of_data_goes_on_with_a_members_optimiser_as_other_runs_do(trainer):
    config = {"envs": 4, "lineages": "main", "freeze_steps": 32, "keep_optimiser": True}
    league = trainer("tictactoe", config, league=True)
    while league.train()["frozen"] is None:
        pass
    member = f"{league.run}#{league.result['frozen']}"
    randori.record("tictactoe", "random", episodes=20, out="games.csv")
    player = trainer("tictactoe", init=member)
    clone = trainer("tictactoe", algorithm="bc", data="games.csv", init=member)
    assert optimiser_steps(clone.run) == optimiser_steps(player.run) > 0


@pytest.mark.slow
def test_a_central_critics_optimiser_goes_on_too_if_it_fits(trainer):
    config = {"envs": 4, "lineages": "main", "freeze_steps": 32, "keep_optimiser": True}
    league = trainer("skirmish", config, "mappo", league=True)
    while league.train()["frozen"] is None:
        pass
    member = f"{league.run}#{league.result['frozen']}"
    alike = trainer("skirmish", None, "mappo", init=member)
    other = trainer("skirmish", {"critic_hidden": [8]}, "mappo", init=member)
    steps = [optimiser_steps(each.run, "critic_optimiser") for each in (alike, other)]
    assert steps[0] > steps[1] == 0


def test_an_opponent_whose_name_is_reserved_joins_a_league_under_another(trainer):
    with trainer("tictactoe", out="best") as rival:
        rival.save()
    league = trainer("tictactoe", league=True, opponent="best")
    assert "best_2" in league.config["outsiders"]
