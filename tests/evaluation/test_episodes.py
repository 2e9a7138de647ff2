import functools

import fake_games
import gymnasium
import pytest
from fake_envs import Counter, Noise, ShortOrLong
from gymnasium.vector import SyncVectorEnv

import randori
from randori import UsageError
from randori.evaluation import games


@pytest.mark.parametrize("env", [ShortOrLong, lambda: SyncVectorEnv([ShortOrLong] * 8)])
def test_short_episodes_are_not_favoured(env):
    found = randori.evaluate(env, "random", episodes=203)
    assert len(found.returns) == found.episodes == 203
    assert found.return_ci95[0] < 0.5 < found.return_ci95[1] < found.return_ci95[0] + 0.15
    assert found.length_mean == pytest.approx(1 + 99 * found.return_mean)


def test_episodes_do_not_depend_on_how_many_copies_play_them(trainer):
    training = trainer("CartPole-v1")
    training.train()
    make = functools.partial(randori.evaluate, player=training.agent)
    alone = make(gymnasium.make("CartPole-v1"), episodes=25).returns
    assert alone == make("CartPole-v1", episodes=30).returns[:25]
    assert alone != make("CartPole-v1", episodes=25, seed=1).returns


def test_players_meet_the_same_episodes(trainer):
    players = ["random", trainer(Noise).agent]
    first, second = (randori.evaluate(Noise, each, episodes=30).returns for each in players)
    assert first == second
    assert len(set(first)) == 30


def test_a_finished_copy_is_not_stepped_while_others_play_on():
    made = []

    def make():
        made.append(Counter(length=10 if len(made) % 2 else 1))
        return made[-1]

    randori.evaluate(make, "random", episodes=2)
    played = made[-2:]  # The first two were only probed.
    assert [(env.total, env.closed) for env in played] == [(1, True), (10, True)]


def test_an_endless_episode_is_an_error_unless_it_is_cut_on_purpose(monkeypatch):
    monkeypatch.setattr(games, "MAX_GAME_STEPS", 50)
    with pytest.raises(UsageError, match="max_steps="):
        randori.evaluate(Counter(length=-1), "random")
    assert (
        randori.evaluate(Counter(length=-1), "random", episodes=2, max_steps=4).returns == [10] * 2
    )


def test_a_deterministic_player_meets_itself_in_varied_games():
    alone = randori.evaluate("connect4", fake_games.lowest)
    assert (alone.opening, abs(alone.seat_returns[0]) < 0.9) == (3, True)
    assert randori.evaluate("connect4", fake_games.lowest, opponent=fake_games.lowest).opening == 3
    assert randori.evaluate("connect4", fake_games.lowest, opening=0).seat_returns == [1, -1]
    assert randori.evaluate("connect4", "random").opening == 0
