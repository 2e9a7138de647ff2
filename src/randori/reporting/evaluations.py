"""Fresh evaluation episodes, and a video, of a run's latest agent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from randori.agents.loading import agent_from
from randori.agents.options import split_options
from randori.api.evaluate import EvalConfig, Evaluator, runner_for
from randori.base import arguments, imports, secrets, user_code
from randori.base.errors import UsageError
from randori.base.text import listed
from randori.base.types import State
from randori.collect.lineups import with_trained_teams
from randori.envs.env import Renderable, TextRenderable
from randori.evaluation.episodes import Evaluation, first_episode
from randori.registry import env_ids, environments, references
from randori.registry.env_arguments import EnvArguments
from randori.registry.environments import EnvLike
from randori.registry.players import (
    GREEDY,
    UNSAVED,
    PlayerSpec,
    find_player,
    is_script,
    spec_of_agent,
)
from randori.reporting import videos
from randori.reporting.groups import RunData, short_name
from randori.reporting.traces import Trace, trace_episode
from randori.storage.run import RunRecord
from randori.training import run_record


@dataclass(frozen=True)
class EvalRequest:
    """The evaluation that the user asked for. An `env` or opponent of None is each run's own."""

    config: EvalConfig
    env: EnvLike | None
    env_args: Mapping[str, Any]
    baselines: Sequence[PlayerSpec] = ()  # The first is also the config's.


class RunEvaluator:
    """An evaluator of a checkpoint's agent, in the environment as its run then had it."""

    def __init__(self, run: RunData, parts: Mapping[str, State], request: EvalRequest) -> None:
        record = run.record
        config, self._baselines = request.config, request.baselines
        if request.env is None:
            _require_playable(record, config.trust_code)
        if config.trust_code and record.imported_from is not None:
            imports.search_in(Path(record.imported_from))
        self._env, self._arguments = run_record.recall_environment(
            record, request.env, request.env_args
        )
        env_name = short_name(references.portable_name(self._env) or "a Python object")
        is_own_env = (
            references.short_name(env_name) == references.short_name(record.env) or not record.env
        )
        curriculum_changes = secrets.masked(parts["trainer"]["env_changes"]) if is_own_env else {}
        self._changes = {
            name: v for name, v in curriculum_changes.items() if name not in request.env_args
        }
        if not config.trust_code:
            stored = {k: v for k, v in self._arguments.items() if k not in request.env_args}
            arguments.refuse_references(stored)
            arguments.refuse_references(self._changes)
        shown_arguments = listed(EnvArguments(self._arguments, self._changes).shown())
        self.task = ", ".join(filter(None, ["" if is_own_env else env_name, shown_arguments]))
        self._player = spec_of_agent(
            run.name, agent_from(parts["agent"], config.trust_code), UNSAVED
        )
        with environments.opened(self._env, 1, self._arguments, self._changes) as env:
            env_spec = with_trained_teams(env.layout, [self._player.seat(env)])
            self._modes = getattr(env, "render_modes", ())
        self._is_single_agent = env_spec.seats == 1
        seats = record.settings.get("seats")
        has_opponent = env_spec.seats > 1 and (seats or not env_spec.is_one_team)
        self._config = replace(
            config,
            opponent=(config.opponent or _default_opponent(record, config.trust_code))
            if has_opponent
            else None,
            seats=seats if has_opponent else None,
            max_steps=record.settings.get("eval_max_steps"),
            one_copy=record.settings.get("envs") == 1
            and environments.may_have_side_effects(self._env),
        )

    def evaluate(self) -> Evaluation:
        """Play the episodes."""
        with Evaluator(self._env, self._config, self._arguments, self._changes) as evaluator:
            return evaluator.evaluate(self._player)

    def evaluate_baselines(self) -> list[Evaluation]:
        """Have each baseline play the same episodes."""
        config = replace(self._config, baseline=None)
        with Evaluator(self._env, config, self._arguments, self._changes) as evaluator:
            return list(map(evaluator.evaluate, self._baselines))

    def trace(self) -> dict[str, Trace]:
        """The first episode of the agent and of each baseline, or nothing in a game."""
        if not self._is_single_agent:
            return {}
        config = self._config
        with environments.opened(self._env, 1, self._arguments, self._changes) as env:
            return {
                each.name: trace_episode(
                    runner_for(env, each, None, config), config.seed, config.max_steps
                )
                for each in (self._player, *self._baselines)
            }

    def record_video(self) -> videos.EpisodeVideo | None:
        """A video of the first episode, or None if the environment cannot be rendered."""
        failure = None
        for mode in ("rgb_array", "ansi"):
            if self._modes and mode not in self._modes:
                continue
            try:
                if (video := self._record_in_mode(mode)) is not None:
                    return video
            except UsageError as error:
                failure = error if mode in self._modes else failure
        if failure is not None:
            raise failure
        return None

    def _record_in_mode(self, mode: str) -> videos.EpisodeVideo | None:
        config = self._config
        render_mode = mode if self._modes else None
        opponent = (
            None if config.opponent is None else find_player(config.opponent, config.trust_code)
        )
        max_steps = min(config.max_steps or videos.MAX_STEPS, videos.MAX_STEPS)
        with environments.opened(self._env, 1, self._arguments, self._changes, render_mode) as env:
            steps = first_episode(
                runner_for(env, self._player, opponent, config), config.seed, max_steps
            )
            if mode == "rgb_array" and isinstance(env, Renderable):
                return videos.image_video(steps, lambda: env.render(0), env.frames_per_second)
            if mode == "ansi" and isinstance(env, TextRenderable):
                video = videos.text_video(steps, lambda: env.text(0, None))
                return video if any(lines for _, lines in video.texts) else None
        return None


def _require_playable(record: RunRecord, trust_code: bool) -> None:
    if record.env is None or env_ids.is_space_file(record.env):
        raise UsageError("The run does not name an environment. Give one with --env.")
    if env_ids.names_code(record.env) and not trust_code:
        way = "Name it" if record.env.startswith("__main__:") else "Pass --trust-code, or name it"
        raise UsageError(f"Its environment {record.env} is code. {way} with --env FILE.py:NAME.")


def _default_opponent(record: RunRecord, trust_code: bool) -> str:
    """The script that the run played or was measured against, or else `random`."""
    for name in (record.opponent, record.settings.get("eval_opponent")):
        bare = split_options(str(name).removeprefix(GREEDY))[0]
        if is_script(bare) and bare != "human" and (trust_code or not user_code.is_reference(bare)):
            return str(name)
    return "random"
