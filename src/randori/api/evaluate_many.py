"""The `eval` command's work: many players on the same episodes, going on past broken ones."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from randori.agents.options import split_options
from randori.api.evaluate import EvalConfig, Evaluator
from randori.base.errors import describe
from randori.base.secrets import scrubbed
from randori.base.types import State
from randori.evaluation.across_runs import AcrossRuns, RunReturns, across_like_runs
from randori.evaluation.episodes import Evaluation
from randori.league.lineage_config import BEST
from randori.registry.env_arguments import agreed_arguments
from randori.registry.environments import EnvLike
from randori.registry.player_sets import Selection, run_of
from randori.registry.players import GREEDY, Origin, PlayerSpec, find_player, locate, origin_of
from randori.tracking.downloads import is_tracked

log = logging.getLogger(__name__)


@dataclass
class Comparison:
    """The result or the failure of each player."""

    results: list[Evaluation] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    groups: list[AcrossRuns] = field(default_factory=list)  # Of like runs.
    runs: int = 0  # That the results come from.

    @property
    def across_runs(self) -> AcrossRuns | None:
        """The one group, if it has all the runs."""
        return self.groups[0] if [each.runs for each in self.groups] == [self.runs] else None

    def plain(self) -> State:
        """The comparison as JSON data."""
        across = None if self.across_runs is None else asdict(self.across_runs)
        return {
            "results": [{k: v for k, v in vars(r).items() if k != "records"} for r in self.results],
            "across_runs": across and {k: v for k, v in across.items() if k != "players"},
            "groups": list(map(asdict, self.groups)),
            "failures": [
                {"player": name, "error": reason} for name, reason in self.failures.items()
            ],
        }


def evaluate_many(
    env: EnvLike,
    selection: Selection,
    config: EvalConfig,
    env_args: Mapping[str, Any],
    progress: Callable[[Evaluation], object],
) -> Comparison:
    """Evaluate each player. With only one, its error is raised and not just reported."""
    comparison = Comparison(failures=dict(selection.failures))
    order = [*selection.failures, *selection.players]
    alone = len(order) == 1
    for name, reason in comparison.failures.items():
        log.warning("%s is left out. %s", name, reason)

    @contextlib.contextmanager
    def attempting(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if alone:
                raise
            comparison.failures[name] = scrubbed(describe(error)).removeprefix(f"{name}: ")
            log.warning("%s is left out. %s", name, comparison.failures[name])

    human = any(name.removeprefix(GREEDY) == "human" for name in selection.players)
    origins: dict[str, Origin | None] = {}
    for name in selection.players:
        with attempting(name):
            origins[name] = origin_of(name)
    opponents = []
    if config.opponent is not None:
        opponent = find_player(config.opponent, config.trust_code)
        config = replace(config, opponent=opponent)
        opponents = [(opponent.name, opponent.origin)]
    if config.baseline is not None:
        baseline = find_player(config.baseline, config.trust_code)
        config = replace(config, baseline=baseline)
        opponents.append((baseline.name, baseline.origin))
    env_arguments = agreed_arguments(
        env, env_args, [*origins.items(), *opponents], config.trust_code
    )
    scored: dict[tuple[object, str], RunReturns] = {}  # A run counts once, by its last player.
    config = replace(config, one_copy=env_arguments.one_copy)
    with Evaluator(env, config, env_arguments.initial, env_arguments.changes, human) as evaluator:
        evaluator.agree_on_teams(() if alone else _loadable(selection.players, config.trust_code))
        in_videos: dict[str, PlayerSpec] = {}
        for name in origins if config.video is not None else ():
            with attempting(name):
                player = find_player(name, config.trust_code)
                evaluator.check(player)
                in_videos[name] = player
        if in_videos:
            evaluator.record_videos(in_videos.values())
        for name in (name for name in selection.players if name not in comparison.failures):
            with attempting(name):  # One at a time, so that many agents need little memory.
                player = in_videos.get(name) or find_player(name, config.trust_code)
                result = replace(evaluator.evaluate(player), env_args=env_arguments.shown())
                if player.origin is not None:
                    run = _scored(result, player.origin)
                    scored[_identity(name), run.conditions] = run
                comparison.results.append(result)
                progress(result)
    comparison.failures = {
        name: comparison.failures[name] for name in order if name in comparison.failures
    }
    comparison.groups = across_like_runs(list(scored.values()))
    comparison.runs = len(scored)
    return comparison


def _scored(result: Evaluation, origin: Origin) -> RunReturns:
    """A run's returns. Its best agent may be from any step, so that takes the run's length."""
    name = result.player.removeprefix(GREEDY)
    folder, member = locate(name)
    latest = (origin_of(str(folder)) or origin) if member == BEST else origin
    conditions = repr([name != result.player, member, split_options(name)[1]])
    return RunReturns(result.player, origin.record, latest.iteration, conditions, result.returns)


def _identity(player: str) -> object:
    """A key that is the same for all the players of one run."""
    folder = run_of(player)
    return folder.parent if folder and is_tracked(player.removeprefix(GREEDY)) else folder


def _loadable(names: Iterable[str], trust_code: bool) -> Iterator[PlayerSpec]:
    for name in names:
        try:
            player = find_player(name, trust_code)
        except Exception:  # It is reported when its turn comes.
            continue
        yield player
