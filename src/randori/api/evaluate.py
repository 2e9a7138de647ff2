"""The `evaluate` function: one player's returns over fresh episodes."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from randori.agents.options import MAX_SIMULATIONS
from randori.base.errors import UsageError, whole_number, whole_or_none
from randori.collect.lineups import lineups_against, with_trained_teams
from randori.collect.runner import EnvRunner
from randori.collect.user_metrics import MetricsFn
from randori.distributed.placement import Placement
from randori.envs.env import Env, Renderable, TakesOptions, Teams
from randori.envs.teams import teamed
from randori.evaluation.cases import CasesLike, read_cases
from randori.evaluation.episodes import (
    EpisodeBatch,
    Evaluation,
    compared,
    first_episode,
    play_batch,
    summarise,
)
from randori.evaluation.openings import opening_for
from randori.evaluation.parallel import ParallelEpisodes
from randori.evaluation.terminal import TerminalRenderer
from randori.maths.rng import MAX_SEED
from randori.registry import environments
from randori.registry.env_arguments import arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, PlayerSpec, find_player, searching
from randori.registry.references import find_function
from randori.storage.video import Video

MAX_EPISODES = 100_000


@dataclass
class EvalConfig:
    """The settings of an evaluation. Most fields are `evaluate`'s arguments."""

    episodes: Any = None  # Then a count: that of any `cases`, or else 100.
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
    opening_against_any_opponent: bool = (
        False  # Whether an `opening` of None acts against another player too.
    )
    overwrite: bool = False
    one_copy: bool = False  # Whether no more than one may be open.
    cases: Any = None  # A `CasesLike`, and then a list.
    baseline: PlayerLike | PlayerSpec | None = None

    def __post_init__(self) -> None:
        if self.cases is not None:
            self.cases = read_cases(self.cases)
            if self.episodes not in (None, len(self.cases)):
                raise UsageError("There is one episode for each case. Leave `episodes` out.")
            self.episodes = len(self.cases)
        episodes = 100 if self.episodes is None else self.episodes
        self.episodes = whole_number("episodes", episodes, most=MAX_EPISODES)
        self.seed = whole_number("seed", self.seed, 0, MAX_SEED)
        self.max_steps = whole_or_none("max_steps", self.max_steps)
        self.opening = whole_or_none("opening", self.opening, 0)
        self.simulations = whole_or_none("simulations", self.simulations, 0, MAX_SIMULATIONS)
        if self.seats is not None and self.opponent is None:
            raise UsageError("`seats` leaves the other seats to an opponent. Give one too.")


def evaluate(
    env: EnvLike,
    player: PlayerLike | Sequence[PlayerLike],
    *,
    episodes: int = 100,
    cases: CasesLike = None,
    baseline: PlayerLike | None = None,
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
) -> Any:
    """The `Evaluation` of fresh `episodes`. A list of players gives a list.

    With `cases` (a CSV or JSON Lines file, a DataFrame or a list of dicts) there is an episode for
    each row, which `reset` gets as `options`. A `baseline` plays the same ones, and each result has
    its paired difference from that. The episodes share no seed with any training run.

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
    config = EvalConfig(
        episodes=None if episodes == 100 else episodes,  # Cases override the default.
        cases=cases,
        seed=seed,
        greedy=greedy,
        max_steps=max_steps,
        metrics=metrics,
        video=video,
        trust_code=trust_code,
        opponent=opponent,
        seats=seats,
        simulations=simulations,
        opening=opening,
        overwrite=overwrite,
    )
    config.placement = Placement.parse(workers, address, cluster)
    several = isinstance(player, list | tuple)
    given: Any = player if several else [player]
    specs = [find_player(each, trust_code) for each in given]
    others = [
        None if each is None else find_player(each, trust_code) for each in (opponent, baseline)
    ]
    arguments = arguments_for(env, env_args, *specs, *others, trust_code=trust_code)
    config.opponent, config.baseline = others
    config.one_copy = arguments.one_copy
    human = any(each.is_human for each in specs)
    with Evaluator(env, config, arguments.initial, arguments.changes, human) as evaluator:
        evaluator.agree_on_teams(specs if several else ())
        evaluator.record_videos(specs)
        results = [replace(evaluator.evaluate(each), env_args=arguments.shown()) for each in specs]
    return results if several else results[0]


def evaluate_one(
    env: EnvLike,
    player: PlayerSpec,
    config: EvalConfig,
    env_args: Mapping[str, Any],
    env_changes: Mapping[str, Any] | None = None,
) -> Evaluation:
    """The evaluation of a player that has been looked up."""
    with Evaluator(env, config, env_args, env_changes, player.is_human) as evaluator:
        evaluator.record_videos([player])
        return evaluator.evaluate(player)


class Evaluator(contextlib.ExitStack):
    """An open environment in which any number of players meet the same episodes.

    Use it in a `with` block.
    """

    def __init__(
        self,
        env: EnvLike,
        config: EvalConfig,
        env_args: Mapping[str, Any],
        env_changes: Mapping[str, Any] | None = None,
        human: bool = False,
    ) -> None:
        super().__init__()
        self._source = env
        self._config = config
        self._arguments = env_args, env_changes
        self._video = None if config.video is None else Video(config.video, config.overwrite)
        self._metrics_fn = find_function("metrics", config.metrics)
        given = config.opponent
        self._opponent = None if given is None else find_player(given, config.trust_code)
        given = config.baseline
        self._baseline = None if given is None else find_player(given, config.trust_code)
        self._baseline_results: dict[int, Evaluation] = {}  # By the steps of the opening.
        self._shown = config.render or human or bool(self._opponent and self._opponent.is_human)
        if config.placement.workers:
            environments.require_workers_can_play(env, self._shown)
        with contextlib.ExitStack() as stack:
            self._copies = stack.enter_context(contextlib.ExitStack())
            self._open(config.episodes)
            # A mistake in the opponent, the baseline or the cases is no fault of any one player.
            if self._opponent or self._baseline or config.cases:
                self._runner(self.env, self._baseline or find_player("random"))
            self._parallel = None
            if config.placement.workers:
                open_env = environments.opener_for_workers(env, env_args, env_changes or {})
                self._parallel = stack.enter_context(
                    ParallelEpisodes(
                        open_env, self.env, config.episodes, config.episodes, config.placement
                    )
                )
            self.enter_context(stack.pop_all())

    def evaluate(self, player: PlayerSpec) -> Evaluation:
        """Play the episodes, and compare them with any baseline's."""
        searching([player], self._config.simulations)
        found = self._play(player, self._opening(player))
        if self._baseline is not None and found.opening not in self._baseline_results:
            self._baseline_results[found.opening] = self._play(self._baseline, found.opening)
        return compared(found, self._baseline_results.get(found.opening))

    def _play(self, player: PlayerSpec, opening: int) -> Evaluation:
        config = self._config
        runner = self._runner(self.env, player)
        episodes = range(config.episodes)
        if self._parallel is None:
            observers = [TerminalRenderer()] if self._shown else []
            batch = play_batch(
                runner,
                episodes,
                config.seed,
                config.max_steps,
                self._metrics_fn,
                observers,
                opening,
            )
            batches = [batch]
        else:
            sent = replace(
                config, metrics=self._metrics_fn, opponent=self._opponent, video=None, baseline=None
            )
            method = functools.partial(_worker_method, player, sent, opening)
            batches = self._parallel.map(method, self._parallel.chunks(episodes))
        return summarise(runner, batches, opening)

    def record_videos(self, players: Iterable[PlayerSpec]) -> None:
        """Write each player's first episode to the video, if one is wanted."""
        if self._video is None:
            return
        config = self._config
        openings = [(player, self._opening(player)) for player in players]
        self._copies.close()  # It may allow only one copy.
        with environments.opened(self._source, 1, *self._arguments, render="rgb_array") as rendered:
            if not isinstance(rendered, Renderable):
                raise UsageError("This environment cannot be drawn. Give it a `render` method.")
            runners = [(self._runner(rendered, player), steps) for player, steps in openings]
            episodes = (
                first_episode(t, config.seed, config.max_steps, steps) for t, steps in runners
            )
            pauses = itertools.chain.from_iterable(episodes)
            self._video.write((rendered.render(0) for _ in pauses), rendered.frames_per_second)
        self._open(self.env.copies)

    def agree_on_teams(self, players: Iterable[PlayerSpec]) -> None:
        """Seat everyone in the teams of the first of `players` that has any, so returns compare."""
        spec = self.env.layout
        config = self._config
        if self._opponent is not None and config.seats is None and spec.seats > 2:
            agents = (each.seat(self.env) for each in players if each.agent is not None)
            self._config = replace(config, teams=with_trained_teams(spec, agents).teams)

    def check(self, player: PlayerSpec) -> None:
        """Raise `UsageError` unless `player` can play."""
        self._runner(self.env, player)

    def _open(self, episodes: int) -> None:
        opened = environments.opened_to_play(
            self._source, episodes, *self._arguments, self._shown, self._config.one_copy
        )
        self.env = self._copies.enter_context(opened)

    def _opening(self, player: PlayerSpec) -> int:
        """The random steps that open each episode.

        Against another player there are none by default, since the game from its real start is what
        is being measured.
        """
        config = self._config
        may_vary = config.opening_against_any_opponent or (self._opponent or player).is_same_as(
            player
        )
        if config.opening is not None or not may_vary:
            return config.opening or 0
        runner = self._runner(self.env, player)
        return opening_for(runner, config.episodes, config.seed, config.max_steps, self._shown)

    def _runner(self, env: Env, player: PlayerSpec) -> EnvRunner:
        return runner_for(env, player, self._opponent, self._config)


def runner_for(
    env: Env, player: PlayerSpec, opponent: PlayerSpec | None, config: EvalConfig
) -> EnvRunner:
    """A runner with `player` and any `opponent` seated in `env` as `config` says."""
    named = player.searching(config.simulations).seat(env, config.greedy)
    if opponent is None:
        runner = EnvRunner(env, [named])
    else:
        pair = [named, opponent.seat(env)]
        spec = teamed(env.layout, config.teams or None)
        runner = EnvRunner(env, pair, lineups_against(spec, pair, config.seats))
    if config.cases:
        require_takes_cases(env)
        runner.cases = config.cases
    return runner


def require_takes_cases(env: Env) -> None:
    """Refuse an environment that cannot be reset with `options`."""
    if not isinstance(env, TakesOptions):
        raise UsageError(
            "Cases need a single Gymnasium environment, whose reset() takes `options`."
        )


def _worker_method(
    player: PlayerSpec, config: EvalConfig, opening: int, env: Env
) -> Callable[[range], EpisodeBatch]:
    opponent = None if config.opponent is None else find_player(config.opponent)
    runner = runner_for(env, player, opponent, config)
    metrics_fn = find_function("metrics", config.metrics)
    return lambda episodes: play_batch(
        runner, episodes, config.seed, config.max_steps, metrics_fn, (), opening
    )
