"""The lineages and the pool, and what happens to them: founding, freezing and resetting."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from randori.base import arguments, user_code
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.collect.source import Seeds
from randori.league import final_ratings
from randori.league.lineage import Lineage, now
from randori.league.lineage_config import LineageConfig, lead_of, lineage_configs
from randori.league.matchmaking import MAIN, OUTSIDER, Matchups
from randori.league.payoffs import Payoffs
from randori.league.pool import Pool
from randori.league.roles import ROLES, should_freeze
from randori.league.settings import LeagueSettings, for_algorithm
from randori.league.standings import Founder, LeagueStandings
from randori.league.worker import LineageState
from randori.learning.algorithm import Learner
from randori.learning.multi_policy import optimisers_in, with_optimisers
from randori.maths.rng import Purpose, derive
from randori.players.opponent_sampler import Seatable


class WarmStart(NamedTuple):
    """The agent that a run, or a lineage, begins as."""

    name: str
    weights: State
    optimiser: State  # As `optimisers_in` gives it, or empty.

    def give_to(self, learner: Learner[Any]) -> None:
        """Have a new `learner` go on from it."""
        learner.restore(self.weights, with_optimisers(learner.state(), self.optimiser))


class ExternalPlayer(NamedTuple):
    """A player from outside, on its way into the pool."""

    player: str  # Its own name.
    agent: State | None  # None for a script.
    greedy: bool


class LeagueFactories(NamedTuple):
    """What a league needs from the rest of the program."""

    init_agent: Callable[
        [int, WarmStart | None], tuple[State, State]
    ]  # A seed's weights and learner.
    revive: Callable[[str, State, bool], Seatable]  # As in `Pool`.
    outsider: Callable[[str], ExternalPlayer]  # By its name in the league.
    script: Callable[[str], Seatable | None]  # Likewise, if it is one.


class Population:
    """It is empty until `settle` is called, which `restore` may come before."""

    def __init__(
        self, settings: LeagueSettings, seed: int, means: LeagueFactories, pool: Pool
    ) -> None:
        self.seed, self._means, self._pool = seed, means, pool
        self.ladder = LeagueStandings(settings.rated, by_returns=True)
        self.lineages: dict[str, Lineage] = {}
        self.start: WarmStart | None = None
        self.generator = np.random.default_rng(derive(seed, Purpose.LEAGUE))
        self.steps = 0  # Of the whole league.
        self.lineage_configs = lineage_configs(settings)
        self.lead = lead_of(self.lineage_configs)
        self._ratings: Array | None = None

    def settle(self, settings: LeagueSettings) -> None:
        """Go on with `settings`, founding any new lineage and admitting any new outsider.

        A lineage that they leave out is kept, and takes no turns. An error changes nothing.
        """
        found, ladder = lineage_configs(settings), self.ladder
        self._require_continuity(found, settings.outsiders)
        known = {head.name for head in ladder.heads}
        new = {name: self._means.outsider(name) for name in settings.outsiders if name not in known}
        self._pool.keep_only(set(ladder.names.tolist()))
        self.lineage_configs = found
        ladder.rated, ladder.by_returns = settings.rated, settings.win_rate == "returns"
        ladder.heads = [
            head._replace(player=settings.outsiders.get(head.name, head.player))
            for head in ladder.heads
        ]
        for name in sorted(found.keys() - known, key=[self.lead, *found].index):
            self._found(name, found[name])
        for name, (player, agent, greedy) in new.items():
            self._pool.add(self._about(name, name, OUTSIDER, player, greedy), agent)
            ladder.enter(Founder(name, OUTSIDER, player))
        self._ratings = None

    @property
    def ratings(self) -> Array:
        """Each player's Elo."""
        if self._ratings is None:
            self._ratings = self.ladder.ratings()
        return self._ratings

    @property
    def present(self) -> Array:
        """[player] false for a member whose files have been found damaged."""
        return ~np.isin(self.ladder.names, list(self._pool.lost))

    def matchups(self, name: str) -> Matchups:
        """The league as one lineage sees it."""
        view = self.ladder.matchups(self.lineages[name].number, self.ratings)
        if not self._pool.lost:
            return view
        present = self.present
        roles = np.where(present, view.roles, "")
        return replace(view, frozen=view.frozen & present, roles=roles, nash=view.nash * present)

    def player(self, number: int) -> Seatable | None:
        """A lineage as it now is, or a member unless its files are damaged."""
        name = str(self.ladder.names[number])
        if name in self.lineages:
            return self._means.revive(name, self.lineages[name].progress.weights, False)
        return self._means.script(name) or self._pool.player(name)

    def is_script(self, number: int) -> bool:
        """Whether a member is a script, and not an agent."""
        return self._means.script(str(self.ladder.names[number])) is not None

    def begin_new_task(self) -> None:
        """The game has changed, so nothing that was played in the old one counts."""
        for lineage in self.lineages.values():
            lineage.begin_task()
        self.ladder.payoffs, self._ratings = Payoffs(), None

    def note_bouts(self, games: Array) -> None:
        """Count `OUTCOME`s between members."""
        ladder = self.ladder
        ladder.payoffs.add(games)
        field = ladder.field()
        ladder.nash, self._ratings = ladder.equilibrium(field[self.present[field]]), None

    def note_turn(self, name: str, progress: LineageState, steps: int, games: Array) -> str | None:
        """Take a lineage's turn. Returns the name of the member that it became, if it did."""
        lineage, ladder = self.lineages[name], self.ladder
        lineage.go_on_from(progress)
        lineage.steps += steps
        lineage.unfrozen_steps += 0 if lineage.warmup_steps else steps
        lineage.warmup_steps = max(lineage.warmup_steps - steps, 0)
        if (charter := self.lineage_configs.get(name)) is None:  # It was retired in mid-turn.
            return None
        settings, self._ratings = charter.settings, None
        lineage.served += steps / (charter.terms.share or np.inf)
        self._catch_up()
        ladder.payoffs.fade(lineage.number, settings.forgetting, len(games))
        ladder.payoffs.add(games)
        view = self.matchups(name)
        rates = view.win_rates[ROLES[charter.terms.role].targets(view)]
        least, enough = settings.min_freeze_steps, settings.freeze_win_rate
        if not should_freeze(lineage.unfrozen_steps, least, rates, enough):
            return None
        member = self._freeze(name)
        lineage.mutate(charter, self.generator)
        if self.generator.random() < charter.terms.reset_chance:
            self._reset(lineage, settings)
        return member

    def state(self) -> State:
        """All of it but the members' own folders."""
        return {
            "ladder": self.ladder.state(),
            "lineages": {name: each.state() for name, each in self.lineages.items()},
            "lead": self.lead,
            "start": self.start and self.start._asdict(),
            "generator": self.generator.bit_generator.state,
            "steps": self.steps,
        }

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self.ladder = LeagueStandings.from_state(state["ladder"])
        self.lineages = {name: Lineage.from_state(s) for name, s in state["lineages"].items()}
        self.lead, self.steps = state["lead"], state["steps"]
        self.start = state["start"] and WarmStart(**state["start"])
        self.generator.bit_generator.state = state["generator"]

    def _catch_up(self) -> None:
        """A lineage is owed nothing for the time in which it had no share."""
        active = [name for name, charter in self.lineage_configs.items() if charter.terms.share]
        least = min(self.lineages[name].served for name in active)
        for name in self.lineages.keys() - set(active):
            self.lineages[name].served = least

    def _found(self, name: str, charter: LineageConfig) -> None:
        number = self.ladder.enter(Founder(name, charter.terms.role))
        seed = derive(self.seed, Purpose.LEAGUE, number)
        progress = self._newborn(seed, self.start)
        served = min((each.served for each in self.lineages.values()), default=0.0)
        self.lineages[name] = Lineage(number, progress, self.start and self.start.name, served)
        self.lineages[name].warmup_steps = getattr(charter.settings, "warmup_steps", 0)
        if charter.terms.role == MAIN:
            self._freeze(name)

    def _newborn(self, seed: int, start: WarmStart | None) -> LineageState:
        return LineageState(*self._means.init_agent(seed, start), Seeds(seed).saved_with(), [])

    def _freeze(self, name: str) -> str:
        lineage, charter = self.lineages[name], self.lineage_configs[name]
        lineage.begun_at, begun_at = now(), lineage.begun_at
        member, settings = self.ladder.next_name(lineage.number), lineage.settings(charter)
        about = self._about(member, name, charter.terms.role, lineage.parent) | {
            "begun_at": begun_at,
            "steps": lineage.steps,
            "settings": arguments.masked_within(for_algorithm(settings.plain())),
        }
        optimiser = optimisers_in(lineage.progress.learner) if settings.keep_optimiser else None
        self._pool.add(about, lineage.progress.weights, optimiser)
        self.ladder.freeze(lineage.number)
        lineage.parent, lineage.unfrozen_steps = member, 0
        self._ratings = None
        return member

    def _reset(self, lineage: Lineage, settings: LeagueSettings) -> None:
        lead = WarmStart(self.lead, self.lineages[self.lead].progress.weights, {})
        start = lead if settings.reset_to == "main" else self.start
        lineage.resets += 1
        seed = derive(self.seed, Purpose.LEAGUE, lineage.number, lineage.resets)
        lineage.go_on_from(self._newborn(seed, start))
        lineage.parent = start and start.name
        warm_up = max(lineage.warmup_steps, getattr(settings, "warmup_steps", 0))
        lineage.warmup_steps = 0 if start is None else warm_up  # Fresh weights have no skill.
        self.ladder.payoffs.erase(lineage.number)

    def _about(
        self, name: str, lineage: str, role: str, parent: str | None, greedy: bool = False
    ) -> State:
        origin = {"name": name, "lineage": lineage, "role": role, "parent": parent}
        return origin | {"greedy": greedy, "frozen_at": now(), "league_steps": self.steps}

    def _require_continuity(
        self, found: Mapping[str, LineageConfig], outsiders: Mapping[str, str]
    ) -> None:
        if self.lead not in found:
            raise UsageError(f"The lineage {self.lead} is the run's agent, so it must stay.")
        roles = {name: each.terms.role for name, each in found.items()}
        roles |= dict.fromkeys(outsiders, OUTSIDER)
        for old, (name, role) in ((h, each) for h in self.ladder.heads for each in roles.items()):
            same = old.name == name and old.role == role
            if role == OUTSIDER and same and old.player != (new := outsiders[name]):
                moved = [user_code.is_reference(each) for each in (new, old.player or "")]
                same = all(moved) and len({*map(user_code.short_name, (new, old.player or ""))}) < 2
            if old.name.lower() == name.lower() and not same:
                raise UsageError(
                    f"{old.name} is already in this league as {old.player or old.role}, and that "
                    "cannot change. Add the new one under another name."
                )


def saved_ladder(state: State, run: Path | None = None) -> tuple[LeagueStandings, int]:
    """The ladder in a population's `state`, and the number there of the run's own agent.

    If its `run` ended there, the ladder has the final ratings.
    """
    ladder = LeagueStandings.from_state(state["ladder"])
    final = run and final_ratings.read(run, ladder)
    return final.ladder if final else ladder, state["lineages"][state["lead"]]["number"]
