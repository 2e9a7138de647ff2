"""Proximal policy optimisation (Schulman et al., 2017).

Collect a rollout, estimate each decision's advantage, and take a few epochs of gradient steps on
an objective that stops rewarding a change in an action's probability beyond a clipped ratio.

Departures from the paper:
- Observations are standardised by running moments.
- The value network learns standardised returns, so no setting depends on the rewards' scale.
- Advantages are whitened over the whole batch, and the gradient's norm is clipped.
- Output layers start at zero.
- The epochs can stop early on a KL limit.
"""

from randori.algorithms.ppo.learner import PPOLearner
from randori.algorithms.ppo.settings import PPOSettings
from randori.toolkit import Algorithm, policy_actor

PPO = Algorithm(
    "Proximal policy optimisation.",
    PPOSettings,
    PPOLearner,
    policy_actor,
)
