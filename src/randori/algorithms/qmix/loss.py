"""How far a team's values are from their targets."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from randori.algorithms.qmix.decisions import Decisions
from randori.algorithms.qmix.settings import QMIXSettings
from randori.algorithms.qmix.team import Team
from randori.experience.replay import Items
from randori.experience.team_steps import closing_rows, lambda_returns, paid
from randori.maths.losses import half_squared_error
from randori.maths.sampling import best_of

_OWN_VALUE_WEIGHT = 0.1


class Terms(NamedTuple):
    """Means over some items. The last two are in reward units."""

    td_loss: float
    value_loss: float  # Of the members' own estimates.
    q_mean: float
    target_mean: float


def loss_and_terms(
    team: Team, lagged: Team, items: Items, settings: QMIXSettings
) -> tuple[Tensor, Terms]:
    """The loss on `items`, with targets from the `lagged` copy of `team`."""
    tensor, unit = team.agents[0].network.tensor, float(team.agents[0].returns.scale[0])
    every = {
        number: decisions
        for number, (agent, span) in enumerate(zip(team.agents, team.slots.spans, strict=True))
        if (decisions := Decisions.of(items, number, agent, span.start)) is not None
    }
    rows = np.concatenate([each.rows for each in every.values()])
    places = rows * team.slots.count + np.concatenate([each.slots for each in every.values()])
    states = None if team.mixer is None else team.mixer.inputs(items.rows["state"])
    where = tensor(places), len(items.rows), states

    chosen, best, own_values = [], [], []
    for number, each in every.items():
        utilities, values, _ = team.agents[number].network(each.inputs)
        chosen.append(utilities.gather(1, tensor(each.columns)).sum(dim=1))
        own_values.append(values)
        with torch.no_grad():
            old = lagged.agents[number].network(each.inputs).policy
            chooser = (utilities if settings.double_q else old).numpy(force=True)
            columns = best_of(chooser, each.masks, team.agents[number].head.edges)
            best.append(old.gather(1, tensor(columns)).sum(dim=1))
    with torch.no_grad():
        ahead = lagged.values(best, *where).numpy(force=True)

    present = np.ones(ahead.shape, bool)
    if ahead.shape[1] > 1:  # Each member estimates the same return, so one can stand for another.
        present = np.bincount(places, minlength=ahead.size).reshape(ahead.shape) > 0
        ahead = np.where(present, ahead, ahead.mean(axis=1, where=present, keepdims=True))
    rewards = paid(items, settings.max_reward) / unit
    trace = settings.gamma, settings.trace_lambda
    targets = np.stack([lambda_returns(items, rewards, a, *trace) for a in ahead.T], axis=1)
    targets, real = targets.astype(np.float32), ~closing_rows(items)

    taught, acted = np.flatnonzero(present & real[:, None]), np.flatnonzero(real[rows])
    predictions, aims = team.values(chosen, *where).ravel()[tensor(taught)], targets.take(taught)
    td_loss = half_squared_error(predictions=predictions, targets=tensor(aims))
    value_loss = half_squared_error(
        predictions=torch.cat(own_values)[tensor(acted)],
        targets=tensor(ahead.mean(axis=1)[rows[acted]]),  # Of the best actions, not those taken.
    )
    means = predictions.mean().item() * unit, float(aims.mean()) * unit
    terms = Terms(td_loss.item(), value_loss.item(), *means)
    return td_loss + _OWN_VALUE_WEIGHT * value_loss, terms
