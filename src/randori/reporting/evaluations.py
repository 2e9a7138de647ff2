"""Has a run's latest agent play fresh episodes for the report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from randori.agents.loading import agent_from
from randori.api.evaluate import EvalConfig, Evaluator, table_for
from randori.api.task_arguments import EnvArguments
from randori.base import imports, secrets, user_code
from randori.base.errors import UsageError
from randori.base.text import listed
from randori.base.types import State
from randori.collect.lineups import as_trained
from randori.envs.env import Renderable, TextRenderable
from randori.evaluation.episodes import Evaluation, first_episode
from randori.registry import env_ids, environments, references
from randori.registry.environments import EnvLike
from randori.registry.players import GREEDY, UNSAVED, find_player, is_script, of_agent
from randori.reporting import videos
from randori.reporting.groups import RunData, short
from randori.storage.run import RunRecord
from randori.training import run_record


@dataclass(frozen=True)
class EvalRequest:
    """What the caller asked for. An `env` or `opponent` of None is each run's own."""

    plan: EvalConfig
    env: EnvLike | None
    env_args: Mapping[str, Any]


class RunEvaluator:
    """A checkpoint's agent, in the environment as its run had it at that moment."""

    def __init__(self, subject: RunData, parts: Mapping[str, State], terms: EvalRequest) -> None:
        record, plan = subject.record, terms.plan
        if terms.env is None:
            _require_playable(record, plan.trust_code)
        if plan.trust_code and record.imported_from is not None:
            imports.search_in(Path(record.imported_from))
        self._env, self._arguments = run_record.recall_environment(
            record, terms.env, terms.env_args
        )
        named = short(references.portable_name(self._env) or "a Python object")
        is_own = references.short_name(named) == references.short_name(record.env) or not record.env
        staged = secrets.masked(parts["trainer"]["env_changes"]) if is_own else {}
        self._changes = {name: v for name, v in staged.items() if name not in terms.env_args}
        in_force = listed(EnvArguments(self._arguments, self._changes).shown())
        self.task = ", ".join(filter(None, ["" if is_own else named, in_force]))
        self._player = of_agent(subject.name, agent_from(parts["agent"], plan.trust_code), UNSAVED)
        with environments.opened(self._env, 1, self._arguments, self._changes) as env:
            layout = as_trained(env.layout, [self._player.seat(env)])
            self._modes = getattr(env, "render_modes", ())
        seats = record.settings.get("seats")
        opposed = layout.seats > 1 and (seats or not layout.is_one_team)
        self._plan = replace(
            plan,
            opponent=(plan.opponent or _yardstick(record, plan.trust_code)) if opposed else None,
            seats=seats if opposed else None,
            max_steps=record.settings.get("eval_max_steps"),
            one_copy=record.settings.get("envs") == 1
            and environments.may_have_side_effects(self._env),
        )

    def evaluate(self) -> Evaluation:
        """Play the episodes."""
        with Evaluator(self._env, self._plan, self._arguments, self._changes) as trials:
            return trials.evaluate(self._player)

    def film(self) -> videos.EpisodeVideo | None:
        """The first of them, unless the environment cannot be drawn at all."""
        failure = None
        for mode in ("rgb_array", "ansi"):
            if self._modes and mode not in self._modes:
                continue
            try:
                if (film := self._filmed(mode)) is not None:
                    return film
            except UsageError as error:
                failure = error if mode in self._modes else failure
        if failure is not None:
            raise failure
        return None

    def _filmed(self, mode: str) -> videos.EpisodeVideo | None:
        plan, asked = self._plan, mode if self._modes else None
        opponent = None if plan.opponent is None else find_player(plan.opponent, plan.trust_code)
        most = min(plan.max_steps or videos.MAX_STEPS, videos.MAX_STEPS)
        with environments.opened(self._env, 1, self._arguments, self._changes, asked) as env:
            pauses = first_episode(table_for(env, self._player, opponent, plan), plan.seed, most)
            if mode == "rgb_array" and isinstance(env, Renderable):
                return videos.in_pictures(pauses, lambda: env.render(0), env.frames_per_second)
            if mode == "ansi" and isinstance(env, TextRenderable):
                film = videos.in_text(pauses, lambda: env.text(0, None))
                return film if any(lines for _, lines in film.texts) else None
        return None


def _require_playable(record: RunRecord, trust_code: bool) -> None:
    if record.env is None or env_ids.is_space_file(record.env):
        raise UsageError("The run does not name an environment. Give one with --env.")
    if env_ids.names_code(record.env) and not trust_code:
        way = "Name it" if record.env.startswith("__main__:") else "Pass --trust-code, or name it"
        raise UsageError(f"Its environment {record.env} is code. {way} with --env FILE.py:NAME.")


def _yardstick(record: RunRecord, trust_code: bool) -> str:
    """The script that the run played or was measured against, or else `random`."""
    for name in (record.opponent, record.settings.get("eval_opponent")):
        bare = str(name).removeprefix(GREEDY)
        if is_script(bare) and bare != "human" and (trust_code or not user_code.is_reference(bare)):
            return str(name)
    return "random"
