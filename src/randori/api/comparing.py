"""Evaluates many players on the same episodes, and goes on past any that are broken."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from randori.api.environments import EnvLike
from randori.api.evaluation import Plan, Trials
from randori.api.likeness import AcrossRuns, Scored, across_like_runs
from randori.api.origins import Origin
from randori.api.players import GREEDY, Candidate, find_player, locate, origin_of
from randori.api.selecting import Selection, run_of
from randori.api.tasks import agreed_arguments
from randori.base.errors import describe
from randori.base.secrets import scrubbed
from randori.base.types import State
from randori.evaluation.episodes import Evaluation
from randori.league.charters import BEST
from randori.tracking.fetching import is_tracked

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
    plan: Plan,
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
    with Trials(env, plan, task.initial, task.changes, human) as trials:
        trials.agree_on_teams(() if alone else _loadable(selection.players, plan.trust_code))
        filmed: dict[str, Candidate] = {}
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


def _loadable(names: Iterable[str], trust_code: bool) -> Iterator[Candidate]:
    for name in names:
        try:
            player = find_player(name, trust_code)
        except Exception:  # It is reported when its turn comes.
            continue
        yield player
