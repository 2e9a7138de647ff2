"""Fresh targets for old games, from a network that lags the learner's a little."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from randori.agents.search_agent import SearchAgent
from randori.algorithms.muzero.loss import Unrolls
from randori.base.threads import side_by_side
from randori.base.types import Array, State
from randori.maths.rng import spawn
from randori.search.guided import SearchConfig


@dataclass(frozen=True)
class ReanalyseConfig:
    """What to refresh, and how."""

    values: bool
    share: float  # Of a batch's starts, whose policies are searched for again.
    style: SearchConfig


@dataclass(frozen=True)
class ReanalyseTask:
    """Reanalysis for an actor to do beside its play: `batches` to finish, or stored `rows`.

    It comes back done, and without the target network's `weights`.
    """

    brief: ReanalyseConfig
    seed: int
    weights: State | None
    task_from: int  # The replay's. If that has changed by its return, it is of no use.
    batches: list[Unrolls] = field(default_factory=list)
    numbers: Array | None = None  # Of the rows, in the replay.
    rows: Array | None = None


class Reanalyser:
    """Holds the target network, on `device`."""

    def __init__(self, weights: State, device: torch.device) -> None:
        self.agent = SearchAgent.from_state(weights, trust_code=True)
        self.agent.guide.network.to(device)

    def finish(
        self, batch: Unrolls, brief: ReanalyseConfig, generator: np.random.Generator
    ) -> Unrolls:
        """`batch`, whose arrays are changed in place, with fresh targets."""
        wanted = batch.looked & (batch.discounts > 0) & brief.values
        if wanted.any():
            batch.landings["values"][wanted] = self._values(batch.landings["sight"][wanted])
        # The starts are in no order, so the first are as good as any. Rounding is by chance.
        starts = int(brief.share * len(batch.rows) + generator.random())
        self._search_again(batch.rows[:starts], brief.style, generator)
        return replace(batch, reanalysed=int(wanted.sum()), researched=starts)

    def _search_again(
        self, rows: Array, style: SearchConfig, generator: np.random.Generator
    ) -> None:
        """Replace the policy and values of each of `rows` [...] that was searched before."""
        searched = rows["policy"].any(axis=-1)
        if count := int(searched.sum()):
            streams = spawn(int(generator.integers(2**63)), count)
            sights, legal = rows["sight"][searched], rows["legal"][searched]
            found = self.agent.plan(sights, legal, streams, style, temperature=1.0)
            rows["policy"][searched], rows["values"][searched] = found.policies, found.values

    def run(self, actor_task: ReanalyseTask) -> ReanalyseTask:
        """Do an errand."""
        assert actor_task.weights is not None
        self.agent.restore(actor_task.weights)
        generator = np.random.default_rng(actor_task.seed)
        if actor_task.rows is not None:
            self._search_again(actor_task.rows, actor_task.brief.style, generator)
        batches = [self.finish(each, actor_task.brief, generator) for each in actor_task.batches]
        return replace(actor_task, weights=None, batches=batches)

    def _values(self, sights: Array) -> Array:
        guide = self.agent.guide
        halves = np.array_split(sights, 2 if guide.is_worth_a_thread(len(sights) // 4) else 1)
        return np.concatenate(side_by_side(lambda half: guide.glance(half)[1], halves))
