"""Evaluates many players on the same episodes, and goes on past any that are broken.

Which runs are alike, and so may be summed up together, in `eval` and in a report.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from randori.api.evaluate import EvalConfig, Evaluator
from randori.api.task_arguments import agreed_arguments
from randori.base import arguments
from randori.base.errors import describe
from randori.base.plain import leaves
from randori.base.secrets import scrubbed
from randori.base.text import shown
from randori.base.types import State
from randori.evaluation.episodes import Evaluation
from randori.league.lineage_config import BEST
from randori.maths.intervals import Interval, interquartile_interval, interquartile_mean
from randori.registry.environments import EnvLike
from randori.registry.player_sets import Selection, run_of
from randori.registry.players import GREEDY, Origin, PlayerSpec, find_player, locate, origin_of
from randori.storage.run import RunRecord
from randori.tracking.downloads import is_tracked

OF_THE_RUN = {"algorithm", "league", "env", "env_args", "opponent", "init", "data"}
OF_THE_RUN |= {"callback", "evaluator", "workers", "device"}
# These change neither what is learned nor how fast.
_BOOKKEEPING = {"budget", "checkpoint_seconds", "keep_checkpoints", "keep_records", "tensorboard"}
_BOOKKEEPING |= {"env_processes", "track_metrics", "track_checkpoints", "track_seconds"}
_MIN_SHARE = 0.8  # Of the longest run's iterations.
_DIGEST_LENGTH = 8


class Scored(NamedTuple):
    """One run's returns, on the same episodes as the others."""

    player: str
    record: RunRecord
    iteration: int  # That it has trained to.
    conditions: str  # All else that its returns depend on, such as the task and the opponent.
    returns: Sequence[float]


@dataclass(frozen=True)
class AcrossRuns:
    """The interquartile mean of like runs' mean returns."""

    runs: int
    iqm: float
    iqm_ci95: Interval | None
    players: list[str]


def facts_of(record: RunRecord) -> dict[str, str]:
    """All that a run was told but its seed, as flat text. Like runs have the same."""
    facts = record.model_dump(include=OF_THE_RUN) | {
        name: value for name, value in record.settings.items() if name not in _BOOKKEEPING
    }
    facts["env_args"] = arguments.shown(record.env_args)
    for name, value in record.env_args.items():
        if not arguments.same_task({name: value}, {name: value}):  # Nothing is known of it.
            facts["env_args"][name] += f" in run {record.id[:_DIGEST_LENGTH]}"
    facts["code"] = {part: digest[:_DIGEST_LENGTH] for part, digest in record.code.items()}
    # What a resume changed: the record has only the latest value.
    for change in reversed(record.changes):
        if (setting := change.get("setting")) in facts:
            old = shown(shown_setting(setting, change.get("old")))
            facts[setting] = f"{old} until step {change.get('steps')}, then {shown(facts[setting])}"
    return {name.replace("/", "."): shown(value) for name, value in leaves(facts)}


def shown_setting(name: str, value: Any) -> Any:
    """A value from a run's log of changes, as JSON for people."""
    return arguments.shown(value) if name == "env_args" and isinstance(value, dict) else value


def across_like_runs(runs: Sequence[Scored]) -> list[AcrossRuns]:
    """A summary of each set of two or more like runs.

    They have the same facts and conditions, and about as much training. A seed counts once, by its
    longest run, since two runs with one seed are not independent.
    """
    by_seed: dict[str, dict[int, Scored]] = {}
    for run in runs:
        key = json.dumps([facts_of(run.record), run.conditions], sort_keys=True)
        seeds = by_seed.setdefault(key, {})
        if run.iteration >= seeds.get(run.record.seed, run).iteration:
            seeds[run.record.seed] = run
    found = []
    for alike in (list(seeds.values()) for seeds in by_seed.values()):
        # Leaving the short ones out would bias the rest, since a run may stop for doing well.
        lengths = [run.iteration for run in alike]
        if len(alike) > 1 and min(lengths) >= _MIN_SHARE * max(lengths):
            returns = np.array([run.returns for run in alike])
            iqm, names = float(interquartile_mean(returns.mean(axis=1))), [r.player for r in alike]
            found.append(AcrossRuns(len(alike), iqm, interquartile_interval(returns), names))
    return found


log = logging.getLogger(__name__)


@dataclass
class Comparison:
    """What came of each player."""

    results: list[Evaluation] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    groups: list[AcrossRuns] = field(default_factory=list)  # Of like runs.
    runs: int = 0  # That the results come from.

    @property
    def across_runs(self) -> AcrossRuns | None:
        """The one group, if it has all the runs."""
        return self.groups[0] if [each.runs for each in self.groups] == [self.runs] else None

    def plain(self) -> State:
        """All of it as JSON data."""
        across = None if self.across_runs is None else asdict(self.across_runs)
        return {
            "results": [{k: v for k, v in vars(r).items() if k != "records"} for r in self.results],
            "across_runs": across and {k: v for k, v in across.items() if k != "players"},
            "groups": list(map(asdict, self.groups)),
            "failures": [{"player": name, "error": why} for name, why in self.failures.items()],
        }


def compare(
    env: EnvLike,
    selection: Selection,
    plan: EvalConfig,
    env_args: Mapping[str, Any],
    progress: Callable[[Evaluation], object],
) -> Comparison:
    """Evaluate each player. With only one, its error is raised and not just reported."""
    found = Comparison(failures=dict(selection.failures))
    order = [*selection.failures, *selection.players]
    alone = len(order) == 1
    for name, why in found.failures.items():
        log.warning("%s is left out. %s", name, why)

    @contextlib.contextmanager
    def attempting(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if alone:
                raise
            found.failures[name] = scrubbed(describe(error)).removeprefix(f"{name}: ")
            log.warning("%s is left out. %s", name, found.failures[name])

    human = any(name.removeprefix(GREEDY) == "human" for name in selection.players)
    origins: dict[str, Origin | None] = {}
    for name in selection.players:
        with attempting(name):
            origins[name] = origin_of(name)
    rivals = []
    if plan.opponent is not None:
        opponent = find_player(plan.opponent, plan.trust_code)
        plan, rivals = replace(plan, opponent=opponent), [(opponent.name, opponent.origin)]
    task = agreed_arguments(env, env_args, [*origins.items(), *rivals])
    scored: dict[tuple[object, str], Scored] = {}  # A run counts once, by its last player.
    plan = replace(plan, one_copy=task.one_copy)
    with Evaluator(env, plan, task.initial, task.changes, human) as trials:
        trials.agree_on_teams(() if alone else _loadable(selection.players, plan.trust_code))
        filmed: dict[str, PlayerSpec] = {}
        for name in origins if plan.video is not None else ():
            with attempting(name):
                trials.check(player := find_player(name, plan.trust_code))
                filmed[name] = player
        if filmed:
            trials.film(filmed.values())
        for name in (name for name in selection.players if name not in found.failures):
            with attempting(name):  # One at a time, so that many agents need little memory.
                player = filmed.get(name) or find_player(name, plan.trust_code)
                result = replace(trials.evaluate(player), env_args=task.shown())
                if player.origin is not None:
                    run = _scored(result, player.origin)
                    scored[_identity(name), run.conditions] = run
                found.results.append(result)
                progress(result)
    found.failures = {name: found.failures[name] for name in order if name in found.failures}
    found.groups, found.runs = across_like_runs(list(scored.values())), len(scored)
    return found


def _scored(result: Evaluation, origin: Origin) -> Scored:
    """A run's best agent may be from any step, so that goes by the length of the whole run."""
    name = result.player.removeprefix(GREEDY)
    folder, member = locate(name)
    latest = (origin_of(str(folder)) or origin) if member == BEST else origin
    conditions = repr([name != result.player, member])
    return Scored(result.player, origin.record, latest.iteration, conditions, result.returns)


def _identity(player: str) -> object:
    """The same for all the players of one run."""
    folder = run_of(player)
    return folder.parent if folder and is_tracked(player.removeprefix(GREEDY)) else folder


def _loadable(names: Iterable[str], trust_code: bool) -> Iterator[PlayerSpec]:
    for name in names:
        try:
            player = find_player(name, trust_code)
        except Exception:  # It is reported when its turn comes.
            continue
        yield player
