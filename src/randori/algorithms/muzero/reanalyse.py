"""Reanalyse: fresh value and policy targets for old games, from the target network."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from randori.agents.search_agent import SearchAgent
from randori.algorithms.muzero.loss import Unrolls
from randori.base.threads import parallel_map
from randori.base.types import Array, State
from randori.maths.rng import spawn
from randori.search.guided import SearchConfig


@dataclass(frozen=True)
class ReanalyseConfig:
    """The settings of reanalysis."""

    values: bool  # Whether to refresh the values that n-step returns bootstrap from.
    share: float  # Of a batch's starts, whose policies are searched for again.
    search: SearchConfig


@dataclass(frozen=True)
class ReanalyseTask:
    """Reanalysis for an actor to do beside its play: `batches` to refresh, or stored `rows`.

    It comes back done, and without the target network's `weights`.
    """

    config: ReanalyseConfig
    seed: int
    weights: State | None
    task_start: int  # The replay buffer's. If that has changed by its return, it is of no use.
    batches: list[Unrolls] = field(default_factory=list)
    indices: Array | None = None  # Of the rows, in the replay buffer.
    rows: Array | None = None


class Reanalyser:
    """The target network, on `device`, and the targets that it refreshes."""

    def __init__(self, weights: State, device: torch.device) -> None:
        self.agent = SearchAgent.from_state(weights, trust_code=True)
        self.agent.model.network.to(device)

    def refresh(
        self, batch: Unrolls, config: ReanalyseConfig, generator: np.random.Generator
    ) -> Unrolls:
        """`batch`, whose arrays are changed in place, with fresh targets."""
        wanted = batch.bootstraps & (batch.discounts > 0) & config.values
        if wanted.any():
            batch.bootstrap_rows["values"][wanted] = self._values(
                batch.bootstrap_rows["sight"][wanted]
            )
        # The starts are in no order, so the first are as good as any. Rounding is random.
        starts = int(config.share * len(batch.rows) + generator.random())
        self._search_again(batch.rows[:starts], config.search, generator)
        return replace(batch, reanalysed=int(wanted.sum()), researched=starts)

    def _search_again(
        self, rows: Array, search_config: SearchConfig, generator: np.random.Generator
    ) -> None:
        """Replace the policy and values of each of `rows` [...] that was searched before."""
        searched = rows["policy"].any(axis=-1)
        if count := int(searched.sum()):
            rng_states = spawn(int(generator.integers(2**63)), count)
            model_input, legal = rows["sight"][searched], rows["legal"][searched]
            output = self.agent.search_batch(
                model_input, legal, rng_states, search_config, temperature=1.0
            )
            rows["policy"][searched], rows["values"][searched] = output.policies, output.values

    def run(self, task: ReanalyseTask) -> ReanalyseTask:
        """The task, done."""
        assert task.weights is not None
        self.agent.restore(task.weights)
        generator = np.random.default_rng(task.seed)
        if task.rows is not None:
            self._search_again(task.rows, task.config.search, generator)
        batches = [self.refresh(each, task.config, generator) for each in task.batches]
        return replace(task, weights=None, batches=batches)

    def _values(self, model_input: Array) -> Array:
        model = self.agent.model
        halves = np.array_split(
            model_input, 2 if model.should_use_two_threads(len(model_input) // 4) else 1
        )
        return np.concatenate(parallel_map(lambda half: model.evaluate(half)[1], halves))
