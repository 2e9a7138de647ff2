"""QMIX (Rashid et al., 2018), with VDN (Sunehag et al., 2018) and independent Q-learning.

Each member gives every action a utility, from its own observations. A mixer turns the utilities of
the chosen actions into the team's value, which learns from a replay of whole episodes. The mixer
reads the global state, but never falls as a utility rises, so members that each take their own best
action take the team's.

Departures from the paper:
- Targets are Peng's Q(λ), with double Q-learning, and the optimiser is Adam (Hu et al., 2021).
- One hypernetwork with a hidden layer gives all of the mixer's weights.
- A member that is dead, absent or waiting for its turn adds nothing to the mix.
- A network is not told its own last action.
- Values are learned in units of the returns' size, so no setting depends on the rewards' scale.
- Each member also learns the team's best value from its own observation, for `agent.value`.
"""

from collections.abc import Sequence

from randori.algorithms.qmix.learner import QMIXLearner
from randori.algorithms.qmix.settings import QMIXSettings
from randori.algorithms.qmix.team import require_discrete
from randori.envs.shape import Env, Layout
from randori.experience.actor import Context, PolicyActor
from randori.experience.team_scribe import TeamScribe
from randori.players.policy import Policy
from randori.players.value_agent import ValueAgent
from randori.toolkit import Algorithm
from randori.toolkit.agents import actor_for
from randori.toolkit.central import overview_for


def _actor(env: Env, settings: QMIXSettings, context: Context) -> PolicyActor:
    def scribe(layout: Layout, policies: Sequence[Policy]) -> TeamScribe:
        require_discrete(policies)
        return TeamScribe(env, layout, policies, overview_for(layout, settings), settings.sequence)

    return actor_for(ValueAgent, env, settings, context, scribe)


QMIX = Algorithm(
    "Q-learning for a team, through a monotonic mixer.", QMIXSettings, QMIXLearner, _actor
)
