"""Evaluates many players on the same episodes, and goes on past any that are broken."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from randori.api.environments import EnvLike
from randori.api.evaluation import Plan, Trials
from randori.api.players import GREEDY, Candidate, find_player
from randori.api.selecting import Selection, run_of
from randori.base.errors import describe
from randori.base.types import State
from randori.evaluation.episodes import Evaluation
from randori.maths.statistics import interquartile_interval, interquartile_mean
from randori.tracking.fetching import is_tracked

log = logging.getLogger(__name__)


@dataclass
class Comparison:
    """What came of each player."""

    results: list[Evaluation] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def across_runs(self) -> State | None:
        """The interquartile mean of the runs' mean returns, if there are several runs.

        A run counts once, by its last player, since its checkpoints are not independent.
        """
        by_run = {_identity(each.player): each.returns for each in self.results}
        returns = np.array([each for run, each in by_run.items() if run is not None])
        if len(returns) < 2:
            return None
        middle = float(interquartile_mean(returns.mean(axis=1)))
        return {"runs": len(returns), "iqm": middle, "iqm_ci95": interquartile_interval(returns)}

    def plain(self) -> State:
        """All of it as JSON data."""
        return {
            "results": [{k: v for k, v in vars(r).items() if k != "records"} for r in self.results],
            "across_runs": self.across_runs(),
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
    alone = len(selection.players) + len(selection.failures) == 1
    for name, why in found.failures.items():
        log.warning("%s is left out. %s", name, why)

    @contextlib.contextmanager
    def attempting(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if alone:
                raise
            found.failures[name] = describe(error).removeprefix(f"{name}: ")
            log.warning("%s is left out. %s", name, found.failures[name])

    human = any(name.removeprefix(GREEDY) == "human" for name in selection.players)
    with Trials(env, plan, env_args, human=human) as trials:
        trials.agree_on_teams(() if alone else _loadable(selection.players, plan.trust_code))
        filmed: dict[str, Candidate] = {}
        for name in selection.players if plan.video is not None else ():
            with attempting(name):
                trials.check(player := find_player(name, plan.trust_code))
                filmed[name] = player
        if filmed:
            trials.film(filmed.values())
        for name in (name for name in selection.players if name not in found.failures):
            with attempting(name):  # One at a time, so that many agents need little memory.
                player = filmed.get(name) or find_player(name, plan.trust_code)
                found.results.append(trials.evaluate(player))
                progress(found.results[-1])
    return found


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
