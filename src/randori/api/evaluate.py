"""Evaluation by name."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from randori.agents.search_agent import MAX_SIMULATIONS
from randori.api.parallel import ParallelEpisodes
from randori.api.task_arguments import EnvArguments, arguments_for
from randori.base.errors import UsageError, whole_number, whole_or_none
from randori.collect.lineups import against, as_trained
from randori.collect.runner import EnvRunner
from randori.collect.user_metrics import MetricsFn
from randori.distributed.placement import Placement
from randori.envs.env import Env, Renderable, Teams
from randori.envs.teams import teamed
from randori.evaluation.episodes import (
    EpisodeBatch,
    Evaluation,
    first_episode,
    play_batch,
    summarise,
)
from randori.evaluation.openings import opening_for
from randori.evaluation.terminal import TerminalRenderer
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, PlayerSpec, find_player, searching
from randori.registry.references import find_function
from randori.storage.video import Video

MAX_EPISODES = 100_000


@dataclass
class EvalConfig:
    """How to evaluate. The fields are `evaluate`'s arguments."""

    episodes: int = 100
    seed: int = 0
    greedy: bool = False
    max_steps: int | None = None
    metrics: MetricsFn | str | None = None
    video: str | os.PathLike[str] | None = None
    trust_code: bool = False
    opponent: PlayerLike | PlayerSpec | None = None
    seats: Sequence[int] | None = None
    render: bool = False
    simulations: int | None = None
    placement: Placement = Placement()  # noqa: RUF009
    teams: Teams = ()  # For every player alike, where the environment has none.
    opening: int | None = 0
    varies_any_pair: bool = False  # Whether an `opening` of None acts against another player too.
    overwrite: bool = False
    one_copy: bool = False  # Whether no more than one may be open.

    def __post_init__(self) -> None:
        self.episodes = whole_number("episodes", self.episodes, most=MAX_EPISODES)
        self.seed = whole_number("seed", self.seed, 0, MAX_SEED)
        self.max_steps = whole_or_none("max_steps", self.max_steps)
        self.opening = whole_or_none("opening", self.opening, 0)
        self.simulations = whole_or_none("simulations", self.simulations, 0, MAX_SIMULATIONS)
        if self.seats is not None and self.opponent is None:
            raise UsageError("`seats` leaves the other seats to an opponent. Give one too.")


def evaluate(
    env: EnvLike,
    player: PlayerLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    greedy: bool = False,
    simulations: int | None = None,
    opponent: PlayerLike | None = None,
    seats: Sequence[int] | None = None,
    opening: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    metrics: MetricsFn | str | None = None,
    video: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    workers: int = 0,
    address: str | None = None,
    cluster: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Play `episodes` fresh episodes, which share no seed with any training run.

    The same `seed` gives the same episodes to every player. Actions are sampled unless `greedy`.
    An agent that searches does so with `simulations`, and with 0 is its bare policy.
    `max_steps` cuts each episode at that length. `metrics` is as in training. `video` is a .gif or
    .mp4 file for the first episode, which replaces any but an earlier one only with `overwrite`.
    `trust_code` is as in `load`. `workers`, `address` and `cluster` are as in `Trainer`, and change
    no result.

    Any argument that is not in `env_args` is as it was when the players trained on `env`.

    In a game the player fills every seat, unless there is an `opponent`. Then it takes `seats`, or
    else one team or seat at a time, and the next in each episode. `opening` steps of each are
    played at random; by default none are, unless a player would repeat one game against itself.
    """
    given = episodes, seed, greedy, max_steps, metrics, video, trust_code, opponent, seats
    plan = EvalConfig(*given, simulations=simulations, opening=opening, overwrite=overwrite)
    plan.placement = Placement.parse(workers, address, cluster)
    own = find_player(player, trust_code)
    plan.opponent = rival = None if opponent is None else find_player(opponent, trust_code)
    task = arguments_for(env, env_args, own, rival)
    plan.one_copy = task.one_copy
    found = evaluate_one(env, own, plan, task.initial, task.changes)
    return replace(found, env_args=task.shown())


def evaluate_one(
    env: EnvLike,
    player: PlayerSpec,
    plan: EvalConfig,
    env_args: Mapping[str, Any],
    env_changes: Mapping[str, Any] | None = None,
) -> Evaluation:
    """`evaluate` for a player that has been found."""
    with Evaluator(env, plan, env_args, env_changes, player.is_human) as trials:
        trials.film([player])
        return trials.evaluate(player)


class Evaluator(contextlib.ExitStack):
    """The episodes of `plan`, for any number of players. Use it in a `with` block."""

    def __init__(
        self,
        env: EnvLike,
        plan: EvalConfig,
        env_args: Mapping[str, Any],
        env_changes: Mapping[str, Any] | None = None,
        human: bool = False,
    ) -> None:
        super().__init__()
        self._source, self._plan, self._arguments = env, plan, (env_args, env_changes)
        self._video = None if plan.video is None else Video(plan.video, plan.overwrite)
        self._measure = find_function("metrics", plan.metrics)
        given = plan.opponent
        self._opponent = None if given is None else find_player(given, plan.trust_code)
        self._shown = plan.render or human or bool(self._opponent and self._opponent.is_human)
        ParallelEpisodes.require_possible(env, plan.placement, self._shown)
        with contextlib.ExitStack() as held:
            self._copies = held.enter_context(contextlib.ExitStack())
            self._open(plan.episodes)
            if self._opponent is not None:  # A mistake in it is no fault of any one player.
                self._table(self.env, find_player("random"))
            self._sharing = None
            if plan.placement.workers:
                counts = plan.episodes, plan.episodes
                task = EnvArguments(env_args, env_changes or {})
                self._sharing = ParallelEpisodes(env, task, self.env, *counts, plan.placement)
                held.enter_context(self._sharing)
            self.enter_context(held.pop_all())

    def evaluate(self, player: PlayerSpec) -> Evaluation:
        """Play the episodes."""
        searching([player], self._plan.simulations)
        plan, table = self._plan, self._table(self.env, player)
        episodes, opening = range(plan.episodes), self._opening(player)
        if self._sharing is None:
            how = plan.seed, plan.max_steps, self._measure, [TerminalRenderer()] * self._shown
            lots = [play_batch(table, episodes, *how, opening)]
        else:
            sent = replace(plan, metrics=self._measure, opponent=self._opponent, video=None)
            method = functools.partial(_lot_player, player, sent, opening)
            lots = self._sharing.map(method, self._sharing.lots(episodes))
        return summarise(table, lots, opening)

    def film(self, players: Iterable[PlayerSpec]) -> None:
        """Write each player's first episode to the video, if one is wanted."""
        if self._video is None:
            return
        plan = self._plan
        openings = [(player, self._opening(player)) for player in players]
        self._copies.close()  # It may allow only one copy.
        with environments.opened(self._source, 1, *self._arguments, render="rgb_array") as drawn:
            if not isinstance(drawn, Renderable):
                raise UsageError("This environment cannot be drawn. Give it a `render` method.")
            tables = [(self._table(drawn, player), steps) for player, steps in openings]
            episodes = (first_episode(t, plan.seed, plan.max_steps, steps) for t, steps in tables)
            pauses = itertools.chain.from_iterable(episodes)
            self._video.write((drawn.render(0) for _ in pauses), drawn.frames_per_second)
        self._open(self.env.copies)

    def agree_on_teams(self, players: Iterable[PlayerSpec]) -> None:
        """Seat everyone in the teams of the first of `players` that has any, so returns compare."""
        layout, plan = self.env.layout, self._plan
        if self._opponent is not None and plan.seats is None and layout.seats > 2:
            agents = (each.seat(self.env) for each in players if each.agent is not None)
            self._plan = replace(plan, teams=as_trained(layout, agents).teams)

    def check(self, player: PlayerSpec) -> None:
        """Raise `UsageError` unless `player` can play."""
        self._table(self.env, player)

    def _open(self, episodes: int) -> None:
        how = *self._arguments, self._shown, self._plan.one_copy
        self.env = self._copies.enter_context(
            environments.opened_to_play(self._source, episodes, *how)
        )

    def _opening(self, player: PlayerSpec) -> int:
        """Against another player, the game from its real start is what is being measured."""
        plan = self._plan
        may_vary = plan.varies_any_pair or (self._opponent or player).is_same_as(player)
        if plan.opening is not None or not may_vary:
            return plan.opening or 0
        table = self._table(self.env, player)
        return opening_for(table, plan.episodes, plan.seed, plan.max_steps, self._shown)

    def _table(self, env: Env, player: PlayerSpec) -> EnvRunner:
        return table_for(env, player, self._opponent, self._plan)


def table_for(
    env: Env, player: PlayerSpec, opponent: PlayerSpec | None, plan: EvalConfig
) -> EnvRunner:
    """`player` seated in `env` as `plan` says."""
    own = player.searching(plan.simulations).seat(env, plan.greedy)
    if opponent is None:
        return EnvRunner(env, [own])
    pair = [own, opponent.seat(env)]
    layout = teamed(env.layout, plan.teams or None)
    return EnvRunner(env, pair, against(layout, pair, plan.seats))


def _lot_player(
    player: PlayerSpec, plan: EvalConfig, opening: int, env: Env
) -> Callable[[range], EpisodeBatch]:
    opponent = None if plan.opponent is None else find_player(plan.opponent)
    table, measure = table_for(env, player, opponent, plan), find_function("metrics", plan.metrics)
    return lambda episodes: play_batch(
        table, episodes, plan.seed, plan.max_steps, measure, (), opening
    )
