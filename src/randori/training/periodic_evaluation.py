"""Evaluation during training: when it is due, against whom, and what it reports."""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from randori.agents.agent import Agent
from randori.algorithms.muzero.settings import SearchSettings
from randori.api.evaluate import EvalConfig, evaluate_one, require_takes_cases
from randori.base import arguments
from randori.base.errors import UsageError, brief, error_context, unknown
from randori.base.plain import plain
from randori.base.settings import Settings
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.collect.lineups import lineups_against
from randori.collect.runner import EnvRunner
from randori.envs.adapters.subprocess_env import SubprocessEnv
from randori.envs.env import Env, EnvSpec
from randori.evaluation.cases import Case, read_cases
from randori.evaluation.episodes import Evaluation
from randori.learning.algorithm import OptionalSettings
from randori.maths.intervals import MIN_SAMPLES
from randori.maths.rng import MAX_SEED, Purpose, derive
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerSpec, find_player
from randori.training import code_digest
from randori.training.curriculum import AnySettings
from randori.training.opponents import find_training_player

EvaluatorFn: TypeAlias = Callable[
    [Agent, Callable[..., Evaluation]], Mapping[str, Any] | Evaluation
]

_PLAY_ONLY_OPTIONS = "metrics", "video", "simulations", "overwrite", "opening"
_DEFAULT_EPISODES = 10
_DEFAULT_GAMES = 100  # Against an opponent.
_MAX_VIDEO_STEPS = 1000
_SEED = derive(0, Purpose.EVALUATION, 1) & MAX_SEED
_TRAINING_GAMES_PER_EVAL_GAME = 10  # When `eval_steps` is not set.


@dataclass(frozen=True)
class PeriodicEvaluator:
    """The evaluator of a run. It plays the same episodes every time, so that results compare.

    They share no seed with training, or with `evaluate` at its default seed.
    """

    env: EnvLike
    env_args: Mapping[str, Any]
    evaluator: EvaluatorFn | None
    env_spec: EnvSpec
    trust_code: bool
    # Closes training's copy if only one may be open, and says whether that is so.
    make_room: Callable[[], bool] = field(default=lambda: False)
    _opponents: dict[str, PlayerSpec] = field(default_factory=dict)  # Each is loaded once.
    _case_files: dict[str, list[Case]] = field(default_factory=dict)
    _digests: dict[int, str | None] = field(default_factory=dict)

    def is_due(self, settings: Settings, result: State, report: Report) -> bool:
        """Whether to evaluate after the iteration that gave `result` and `report`.

        A game is evaluated by default, since the return of self-play says nothing of strength.
        """
        if settings.eval_steps is not None:
            return bool(result["steps"] % settings.eval_steps < report.steps)
        if not self.has_eval_opponent(settings):
            return False
        games = settings.eval_episodes or _DEFAULT_GAMES
        period = _TRAINING_GAMES_PER_EVAL_GAME * games
        return bool((result["episodes"] - games) % period < report.episodes)

    def has_eval_opponent(self, settings: Settings) -> bool:
        """Whether there is an opponent to show strength against, and somewhere to play it."""
        return self.opponent(settings) is not None and not environments.is_built(self.env)

    def with_portable_opponent(self, settings: AnySettings, stage: int) -> AnySettings:
        """`settings`, where each player for evaluation from `stage` on is found from any folder."""

        def renamed(values: State) -> State:
            values = dict(values)
            for name, find in ("eval_opponent", self.opponent), ("eval_baseline", self._baseline):
                with error_context(f"`{name}`"):
                    if name in values and (found := find(settings.revised({name: values[name]}))):
                        values[name] = found.portable_name
            return values

        values = renamed(settings.plain())
        values["stages"][stage:] = map(renamed, values["stages"][stage:])
        return settings.parse(values)

    def opponent(self, settings: Settings) -> PlayerSpec | None:
        """The fixed player that evaluation is against, if any."""
        name = settings.eval_opponent
        alone = self.env_spec.seats == 1 or (self.env_spec.is_one_team and not _seats(settings))
        if name is None or (alone and name == Settings.model_fields["eval_opponent"].default):
            return None
        return self._player(name)

    def _baseline(self, settings: Settings) -> PlayerSpec | None:
        return None if settings.eval_baseline is None else self._player(settings.eval_baseline)

    def _cases(self, settings: Settings) -> list[Case] | None:
        if (path := settings.eval_cases) is None:
            return None
        if settings.eval_episodes is not None:
            raise UsageError(
                "There is one episode for each of `eval_cases`. Leave `eval_episodes` out."
            )
        if path not in self._case_files:
            self._case_files[path] = read_cases(path)
        return self._case_files[path]

    def _player(self, name: str) -> PlayerSpec:
        if name not in self._opponents:
            found = find_training_player(name, self.trust_code)
            self._opponents[name] = self._opponents[found.portable_name] = found
        return self._opponents[name]

    def check_players(self, env: Env, agent: Callable[[], Agent], settings: Settings) -> None:
        """Raise `UsageError` unless the players of an evaluation could be seated in `env`."""
        if self._cases(settings) and not isinstance(env, SubprocessEnv):
            require_takes_cases(env)
        if (baseline := self._baseline(settings)) is not None:
            baseline.seat(env)
        if (opponent := self.opponent(settings)) is not None:
            lineups_against(
                env.layout, [find_player(agent()).seat(env), opponent.seat(env)], _seats(settings)
            )
        elif settings.eval_steps is not None and _seats(settings):
            EnvRunner(env, [find_player(agent()).seat(env)])

    def require_own_environments(self) -> None:
        """Refuse an environment that could only be borrowed from training."""
        if self.evaluator is None:
            self._require_factory()

    def evaluate(self, agent: Agent, settings: Settings, env_changes: State) -> State:
        """The `evaluation` part of a result."""
        agent = _as_in_training(agent, settings)
        agent.seed(_SEED)
        play = functools.partial(self._play, agent, settings, env_changes)
        found = play() if self.evaluator is None else self.evaluator(agent, play)
        if not isinstance(found, Mapping | Evaluation):
            raise UsageError(f"An evaluator must return a dict of metrics, not {brief(found)}.")
        metrics: State = plain(_summarised(found), "What an evaluator returns", exact=False)
        return metrics

    def record_video(self, agent: Agent, settings: Settings, env_changes: State) -> bytes | None:
        """A GIF of an evaluation's first episode, if `eval_video` asks for one."""
        if not settings.eval_video:
            return None
        first_case = (cases := self._cases(settings)) and cases[:1]
        steps = min(settings.eval_max_steps or _MAX_VIDEO_STEPS, _MAX_VIDEO_STEPS)
        one: State = {"episodes": 1, "cases": first_case, "baseline": None, "max_steps": steps}
        with tempfile.TemporaryDirectory() as folder, error_context("`eval_video`"):
            path = Path(folder, "episode.gif")
            self._play(_as_in_training(agent, settings), settings, env_changes, video=path, **one)
            return path.read_bytes()

    def conditions(self, settings: Settings, env_changes: State) -> State | None:
        """All that evaluations must share to be compared, or None if there are none."""
        if settings.eval_steps is None and not self.has_eval_opponent(settings):
            return None
        opponent = self.opponent(settings)
        cases = self._cases(settings)
        return {
            **({"cases": hashlib.sha256(repr(cases).encode()).hexdigest()} if cases else {}),
            "env_args": arguments.store({**env_changes, **settings.eval_env_args}),
            "opponent": opponent and Path(opponent.portable_name).name,
            "options": [settings.eval_episodes, settings.eval_greedy, settings.eval_max_steps],
            "seats": _seats(settings),
            "code": [*map(self._digest, (self.evaluator, opponent and opponent.portable_name))],
        }

    def _digest(self, thing: Any) -> str | None:
        """The digest of the code as first seen, since a later edit has not been imported."""
        if id(thing) not in self._digests:
            self._digests[id(thing)] = code_digest.of(thing)
        return self._digests[id(thing)]

    def loses_to(self, agent: Agent, rival: Agent, settings: Settings, env_changes: State) -> bool:
        """Whether `agent` loses more of an evaluation's games against `rival` than it wins."""
        config = EvalConfig(
            episodes=settings.eval_episodes or _DEFAULT_GAMES,
            seed=_SEED,
            max_steps=settings.eval_max_steps,
            opponent=find_player(_as_in_training(rival, settings)),
            opening=None,
            opening_against_any_opponent=True,
            one_copy=self.make_room(),
        )
        changes = {**env_changes, **settings.eval_env_args}
        own = find_player(_as_in_training(agent, settings))
        games = evaluate_one(self.env, own, config, self.env_args, changes)
        return (games.losses or 0) > (games.wins or 0)

    def _play(
        self,
        agent: Agent,
        settings: Settings,
        env_changes: State,
        *,
        env_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Evaluation:
        """The `play` that an evaluator is given, once its first three arguments are bound."""
        self._require_factory()
        opponent = options.get("opponent", self.opponent(settings))
        cases = options.get("cases", self._cases(settings))
        episodes = _DEFAULT_EPISODES if opponent is None else _DEFAULT_GAMES
        episodes = max(episodes, MIN_SAMPLES) if settings.eval_baseline else episodes
        defaults: State = {
            "episodes": (settings.eval_episodes or episodes) if cases is None else None,
            "cases": cases,
            "baseline": self._baseline(settings),
            "opponent": opponent,
            "seats": None if opponent is None else _seats(settings),
            "seed": _SEED,
            "greedy": settings.eval_greedy,
            "max_steps": settings.eval_max_steps,
        }
        for name in options.keys() - {*defaults, *_PLAY_ONLY_OPTIONS}:
            raise unknown("argument of play():", name, [*defaults, "env_args", *_PLAY_ONLY_OPTIONS])
        changes = {**env_changes, **settings.eval_env_args, **(env_args or {})}
        config = EvalConfig(**defaults | options, trust_code=self.trust_code)
        config.one_copy = self.make_room()
        return evaluate_one(self.env, find_player(agent), config, self.env_args, changes)

    def _require_factory(self) -> None:
        if environments.is_built(self.env):
            raise UsageError(
                "Evaluation needs environments of its own. Give the environment's class or a "
                "function that makes one, and not an instance."
            )


def _as_in_training(agent: Agent, settings: Settings) -> Agent:
    """`agent` with training's small search, unless the user asked for the evaluation.

    The search that it plays with could take longer than all the training between evaluations.
    """
    if settings.eval_steps is None and isinstance(settings, SearchSettings):
        return agent.with_simulations(min(settings.simulations, agent.simulations or 0))
    return agent


def _seats(settings: Settings) -> tuple[int, ...] | None:
    return OptionalSettings.of(settings).seats


def _summarised(found: Any) -> Any:
    if isinstance(found, Evaluation):
        names = ["episodes", "return_mean", "return_ci95", "length_mean"]
        if len(found.seat_returns) > 1:
            names += ["seat_returns"]
        if found.opponent is not None:
            names += ["opponent", "wins", "draws", "losses"]
        if found.baseline is not None:
            names += ["baseline_mean", "difference", "difference_ci95"]
        names += ["success_rate"] if found.success_rate is not None else []
        names += ["info"] if found.info else []
        return found.metrics | {name: getattr(found, name) for name in names}
    if isinstance(found, Mapping):
        return {k: _summarised(v) if isinstance(v, Evaluation) else v for k, v in found.items()}
    return found
