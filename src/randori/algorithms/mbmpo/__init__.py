"""Model-based meta-policy optimisation (Clavera et al., 2018).

An ensemble of dynamics models is fitted to the real steps so far, and each model is treated as a
task. The policy is then meta-learned on imagined rollouts, so that a gradient step would adapt it
to any one model. What the models agree on ends up in the policy, and what they dispute is left to
that step.

The files, in the order in which things happen:

1. `settings`: the hyperparameters, and which environments can be modelled.
2. `real_steps`: the transitions that actors record, and the user's reward and ending functions.
3. `dynamics`: the ensemble.
4. `dynamics_trainer`: the replay buffer of real steps, and how the ensemble is fitted to it.
5. `imagined`: the ensemble as an environment, and rollouts in it.
6. `learner`: one iteration, the inner steps and the outer loss.

Departures from the paper:

- The outer step is ProMP's (Rothfuss et al., 2019): PPO's clipped objective after the inner steps,
  and an adaptive KL penalty before each. The paper uses TRPO.
- The loss penalises the mean of a continuous action for lying beyond its bounds.
- Rewards and endings are learned too, unless the user gives functions for them.
- Imagined episodes are short, start from any real observation, and end with a learned value. That
  value is also the baseline.
- Real steps are played by the policy itself and not by its adaptations, so the returns that are
  reported are those of the agent that is saved.
"""

from collections.abc import Sequence

from randori.agents.policy import Policy
from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.mbmpo.learner import MBMPOLearner
from randori.algorithms.mbmpo.real_steps import RealStepWriter, RewardAndDoneFns
from randori.algorithms.mbmpo.settings import MBMPOSettings, require_supported
from randori.collect.actor import Context, PolicyActor
from randori.envs.env import Env, EnvSpec
from randori.learning.factory import make_policy_actor
from randori.toolkit import Algorithm


def _actor(env: Env, settings: MBMPOSettings, context: Context) -> PolicyActor:
    group = require_supported(env.layout)

    def writer(layout: EnvSpec, policies: Sequence[Policy]) -> RealStepWriter:
        user_fns = RewardAndDoneFns(group, settings)
        return RealStepWriter(group, env.copies, settings.rollout, user_fns)

    return make_policy_actor(PolicyAgent, env, settings, context, writer)


MBMPO = Algorithm(
    "Model-based meta-policy optimisation, for when real steps are costly.",
    MBMPOSettings,
    MBMPOLearner,
    _actor,
    takes_logged_steps=True,
)
