import pytest

from randori.algorithms.dqn import DQNSettings
from randori.algorithms.sac import SACSettings
from randori.training.rare_rewards import RareRewardWatch


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (DQNSettings(), "try --set exploration_bonus"),
        (SACSettings(), "demonstrations as --data"),
        (DQNSettings(exploration_bonus=0.01), None),
    ],
)
def test_the_advice_is_given_once_and_suits_the_algorithm(settings, advice, caplog):
    watch = RareRewardWatch()
    for _ in range(10):
        watch.add([0.0] * 10, 10_000, settings)
    assert [advice in each for each in caplog.messages] == ([True] if advice else [])
