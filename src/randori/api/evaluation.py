"""Evaluation by name."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from randori.api import environments
from randori.api.environments import EnvLike
from randori.api.players import PlayerLike, Seating, find_player, locate
from randori.api.recording import find_function, lasting_name
from randori.base.errors import UsageError, whole_number
from randori.base.types import Array
from randori.envs.shape import Env, Renderable
from randori.evaluation.episodes import Evaluation, first_episode_frames, play_episodes
from randori.experience.watching import Measure
from randori.maths.streams import MOST_SEED
from randori.players.table import Table
from randori.storage.run import peek_record
from randori.storage.video import Video

_MOST_EPISODES = 100_000
_MOST_COPIES = 20  # Enough to share each network call, and few enough to build quickly.

log = logging.getLogger(__name__)


@dataclass
class Plan:
    """How to evaluate. The fields are `evaluate`'s arguments."""

    episodes: int = 100
    seed: int = 0
    greedy: bool = False
    max_steps: int | None = None
    metrics: Measure | str | None = None
    video: str | os.PathLike[str] | None = None
    trust_code: bool = False

    def __post_init__(self) -> None:
        self.episodes = whole_number("episodes", self.episodes, most=_MOST_EPISODES)
        self.seed = whole_number("seed", self.seed, 0, MOST_SEED)
        if self.max_steps is not None:
            self.max_steps = whole_number("max_steps", self.max_steps)


def evaluate(
    env: EnvLike,
    player: PlayerLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    greedy: bool = False,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    metrics: Measure | str | None = None,
    video: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> Evaluation:
    """Play `episodes` fresh episodes, which share no seed with any training run.

    The same `seed` gives the same episodes to every player. Actions are sampled unless `greedy`.
    `max_steps` cuts each episode at that length. `metrics` is as in training. `video` is a .gif or
    .mp4 file for the first episode. `trust_code` is as in `load`.
    """
    plan = Plan(episodes, seed, greedy, max_steps, metrics, video, trust_code)
    return evaluate_each(env, [player], plan, env_args or {})[0]


def evaluate_each(
    env: EnvLike,
    players: Sequence[PlayerLike],
    plan: Plan,
    env_args: Mapping[str, Any],
    env_changes: Mapping[str, Any] | None = None,
) -> list[Evaluation]:
    """`evaluate` for several players, who are all checked before the first one plays."""
    video = None if plan.video is None else Video(plan.video)
    measure = find_function("metrics", plan.metrics)
    found = [find_player(player, plan.trust_code) for player in players]
    for given in players:
        if isinstance(given, str | os.PathLike):
            _warn_of_omitted_arguments(given, env, env_args)
    if video is not None:
        with environments.opened(env, 1, env_args, env_changes, render=True) as drawn:
            if not isinstance(drawn, Renderable):
                raise UsageError("This environment cannot be drawn. Give it a `render` method.")
            video.write(_frames(_tables(drawn, found, plan), plan), drawn.frames_per_second)
    copies = min(plan.episodes, _MOST_COPIES)
    with environments.opened(env, copies, env_args, env_changes) as batched:
        return [
            play_episodes(table, name, plan.episodes, plan.seed, plan.max_steps, measure)
            for (name, _), table in zip(found, _tables(batched, found, plan), strict=True)
        ]


def _tables(env: Env, players: Sequence[tuple[str, Seating]], plan: Plan) -> list[Table]:
    tables = []
    for name, seating in players:
        try:
            tables.append(Table(env, [seating(env)] * env.layout.seats, plan.greedy))
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
    return tables


def _frames(tables: Sequence[Table], plan: Plan) -> Iterator[Array]:
    for table in tables:
        yield from first_episode_frames(table, plan.seed, plan.max_steps)


def _warn_of_omitted_arguments(
    player: str | os.PathLike[str], env: EnvLike, env_args: Mapping[str, Any]
) -> None:
    record = peek_record(locate(player)[0])
    if record is not None and record.env == lasting_name(env):
        stages = [stage.get("env_args", {}) for stage in record.settings.get("stages", [])]
        trained = record.env_args | {name: value for s in stages for name, value in s.items()}
        for name, value in trained.items():
            if name not in env_args:
                log.warning("%s trained with %s=%s, which is not given here.", player, name, value)
