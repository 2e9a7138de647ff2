"""Evaluation in the middle of training."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from randori.api import environments
from randori.api.environments import EnvLike
from randori.api.evaluation import Plan, evaluate_each
from randori.base.errors import UsageError, brief, unknown
from randori.base.plain import plain
from randori.base.settings import Settings
from randori.base.types import State
from randori.evaluation.episodes import Evaluation
from randori.maths.streams import MOST_SEED, Purpose, derive
from randori.players.agent import Agent

Evaluator: TypeAlias = Callable[[Agent, Callable[..., Evaluation]], Mapping[str, Any] | Evaluation]


@dataclass(frozen=True)
class Examiner:
    """Plays the same episodes at every evaluation, so that a change is the agent's and not luck's.

    They share no seed with training, or with `evaluate` at the run's seed.
    """

    env: EnvLike
    env_args: Mapping[str, Any]
    evaluator: Evaluator | None
    seed: int

    def require_own_environments(self) -> None:
        """Refuse an environment that could only be borrowed from training."""
        if self.evaluator is None:
            self._require_factory()

    def examine(self, agent: Agent, settings: Settings, env_changes: State) -> State:
        """The `evaluation` part of a result."""
        seed = derive(self.seed, Purpose.EVALUATION, 1) & MOST_SEED
        agent.seed(seed)
        play = functools.partial(self._play, agent, settings, env_changes, seed)
        found = play() if self.evaluator is None else self.evaluator(agent, play)
        if not isinstance(found, Mapping | Evaluation):
            raise UsageError(f"An evaluator must return a dict of metrics, not {brief(found)}.")
        metrics: State = plain(_summarised(found), "What an evaluator returns", exact=False)
        return metrics

    def _play(
        self,
        agent: Agent,
        settings: Settings,
        env_changes: State,
        own_seed: int,
        *,
        env_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Evaluation:
        self._require_factory()
        defaults: State = {
            "episodes": settings.eval_episodes,
            "seed": own_seed,
            "greedy": settings.eval_greedy,
            "max_steps": settings.eval_max_steps,
        }
        for name in options.keys() - {*defaults, "metrics", "video"}:
            raise unknown("argument of play():", name, [*defaults, "env_args", "metrics", "video"])
        changes = {**env_changes, **settings.eval_env_args, **(env_args or {})}
        return evaluate_each(self.env, [agent], Plan(**defaults | options), self.env_args, changes)[
            0
        ]

    def _require_factory(self) -> None:
        if environments.is_built(self.env):
            raise UsageError(
                "Evaluation needs environments of its own. Give the environment's class or a "
                "function that makes one, and not an instance."
            )


def _summarised(found: Any) -> Any:
    if isinstance(found, Evaluation):
        names = "episodes", "return_mean", "return_ci95", "length_mean"
        return found.metrics | {name: getattr(found, name) for name in names}
    if isinstance(found, Mapping):
        return {k: _summarised(v) if isinstance(v, Evaluation) else v for k, v in found.items()}
    return found
