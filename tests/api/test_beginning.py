import randori
from randori.storage.run import shelf_of


def optimiser_steps(run):
    return shelf_of(run).read(["trainer"]).parts["trainer"]["learner"]["optimiser"]["steps"]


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
