"""A game with no preset and no settings gets the defaults for self-play."""

import pytest
from fake_games import Nim

import randori


@pytest.mark.parametrize("algorithm", ["alphazero", "muzero"])
def test_a_users_game_is_opened_with_the_copies_of_self_play(algorithm):
    with randori.Trainer(algorithm, Nim, out="run") as trainer:
        assert trainer.config["envs"] == 128


def test_an_instance_keeps_its_one_copy():
    with randori.Trainer("muzero", Nim(), out="run") as trainer:
        assert trainer.config["envs"] == 1
