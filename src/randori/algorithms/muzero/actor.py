"""Plays by search, and records the games."""

from dataclasses import dataclass

import numpy as np

from randori.algorithms.muzero.reanalyse import Errand, Reanalyser
from randori.algorithms.muzero.settings import AlphaZeroSettings, MuZeroSettings
from randori.algorithms.muzero.suitability import at_once, only_group, symmetries_for, vet
from randori.base.memory import Need, require_memory
from randori.base.types import Array, State
from randori.envs.components import Weighing
from randori.envs.shape import Env, Group, Step
from randori.envs.symmetries import Symmetries
from randori.experience.actor import Context, Fragment, require_opponent
from randori.experience.games import GameRecorder, row_type
from randori.experience.replay import Items
from randori.experience.tally import Tally
from randori.maths.sampling import draw_from, uniforms
from randori.nets.network import find_device
from randori.players.lineups import against
from randori.players.planner import Planner
from randori.players.player import Choice, Entrant, Turn
from randori.players.table import Table


@dataclass(frozen=True)
class Play:
    """A fragment's experience."""

    items: Items
    steps: int
    values: Array  # [search] to the mover
    depths: Array  # [search]
    symmetries: Symmetries | None
    errand: Errand | None  # One that it has done.


class SearchActor:
    """It is also the player in its own seats.

    It keeps the agent's memory for every seat itself, since it records the opponent's turns too.
    """

    memory_size = 0

    def __init__(
        self, env: Env, settings: MuZeroSettings | AlphaZeroSettings, context: Context
    ) -> None:
        vet(env, settings.dynamics, settings.perfect_information)
        require_opponent(settings.seats, context)
        self._settings, self._style = settings, settings.style()
        self._agent = Planner(only_group(env.layout), settings.design(), self._style)
        self._guide = guide = self._agent.guide
        guide.network.to(find_device(settings.actor_device))
        self._agent.require_room(self._style)
        entrants, lineups = [Entrant("in training", self)], None
        if context.opponent is not None:
            entrants.append(context.opponent)
            lineups = against(env.layout, entrants, settings.seats)
        self._table = Table(env, entrants, lineups)
        self._tally = Tally(self._table, context.measure)
        self._weigh = Weighing(env.layout, settings.reward_weights)
        self._kind, overlap = row_type(guide), settings.unroll + settings.td_steps
        rows = env.copies * (settings.sequence + overlap + settings.rollout)
        advice = "Lower `envs`, `sequence` or `rollout`."
        require_memory(Need("The games in progress", rows * self._kind.itemsize, advice))
        self._recorder = GameRecorder(self._kind, env.copies, settings.sequence, overlap)
        self._memory = np.zeros((env.copies, guide.seats, guide.memory_size), np.float32)
        self._opening = np.zeros(env.copies, np.int64)  # Random moves left, or -1 before the draw.
        symmetries, self._temperature = symmetries_for(env, guide), 1.0
        # An opponent may favour one side of the board, and then a mirrored game is a false one.
        self._symmetries = symmetries if context.opponent is None else None
        self._searches: list[tuple[Array, Array]] = []
        self._errand: Errand | None = None
        self._reanalyser: Reanalyser | None = None

    def start(self, seed: int) -> None:
        self._table.reset(seed)
        self._memory[:], self._opening[:] = 0, -1
        self._recorder.restore(None)
        self._tally.restore(None)

    def begin_task(self) -> None:
        """The environment has changed in mid-episode, so forget the moves that are held back."""
        self._recorder.restore(None)

    def load(self, weights: State) -> None:
        self._agent.restore(weights)
        self._temperature = weights["temperature"]

    def assign(self, errand: Errand) -> None:
        self._errand = errand

    def collect(self) -> Fragment[Play]:
        table, self._searches = self._table, [(np.zeros(0), np.zeros(0, np.intp))]
        for _ in range(self._settings.rollout):
            if (table.step.acting.sum(axis=1) > 1).any():
                raise at_once()
            decisions = table.choose()
            for turn, choice, entrant in decisions:
                if entrant > 0:
                    self._watch(turn, choice)
            self._observe(self._weigh(self._tally.advance(decisions)))
        report = self._tally.report()
        values, depths = map(np.concatenate, zip(*self._searches, strict=True))
        items, errand = self._recorder.take(), self._run_errand()
        return Fragment(Play(items, report.steps, values, depths, self._symmetries, errand), report)

    def check_fit(self, group: Group) -> None:
        """It was made for these seats."""

    def choose(self, turn: Turn) -> Choice:
        rows, memory = self._rows(turn.copies, turn.seats, turn.observations, turn.masks)
        legal, settings = rows["legal"].copy(), self._settings
        found = self._agent.plan(
            rows["sight"], legal, turn.streams, self._style, self._temperature, turn
        )
        self._searches.append((found.values[np.arange(len(rows)), turn.seats], found.depths))

        left, draws = self._opening[turn.copies], uniforms(turn.streams, 2)
        left = np.where(left < 0, (draws[:, 0] * (settings.opening + 1)).astype(int), left)
        self._opening[turn.copies] = (left - 1).clip(0)
        strayed = left > 0
        at_random = strayed | (draws[:, 1] < settings.random_share)
        moves = np.where(at_random, draw_from(legal, turn.streams), found.actions)
        rows["policy"], rows["values"], rows["strayed"] = found.policies, found.values, strayed
        self._record(turn, rows, memory, moves)
        return Choice(self._guide.moves.actions(moves), turn.memory)

    def state(self) -> State | None:
        if (table := self._table.state()) is None:
            return None
        return {
            "table": table,
            "tally": self._tally.state(),
            "recorder": self._recorder.state(),
            "memory": self._memory.copy(),
            "opening": self._opening.copy(),
            **self._weigh.state(),
        }

    def restore(self, state: State) -> bool:
        if not self._weigh.is_as_in(state):
            return False
        if not (self._table.restore(state["table"]) and self._recorder.restore(state["recorder"])):
            return False
        self._tally.restore(state["tally"])
        self._memory[:], self._opening[:] = state["memory"], state["opening"]
        return True

    def _watch(self, turn: Turn, choice: Choice) -> None:
        """Record the opponent's turn. It teaches the dynamics and values, and no policy."""
        rows, memory = self._rows(turn.copies, turn.seats, turn.observations, turn.masks)
        _, rows["values"] = self._guide.glance(rows["sight"])
        self._record(turn, rows, memory, self._guide.moves.of(choice.actions))

    def _observe(self, step: Step) -> None:
        self._recorder.pay(step.rewards)
        over, stopped = np.flatnonzero(step.finished), step.truncated & ~step.terminated
        was_cut = stopped[over].any(axis=1)
        if len(cut := over[was_cut]):
            # The seat that was to move, or if its life has ended, the next that was in play.
            first = step.final_movers[cut, None].clip(0)
            order = (first + np.arange(self._guide.seats)) % self._guide.seats
            seats = order[np.arange(len(cut)), stopped[cut[:, None], order].argmax(axis=1)]
            rows, _ = self._rows(cut, seats, step.final_observations[0][cut, seats], None)
            _, rows["values"] = self._guide.glance(rows["sight"])
            self._recorder.add(cut, rows)
        self._recorder.close(over[~was_cut], cut)
        self._memory[step.terminated | step.truncated] = 0
        self._opening[over] = -1

    def _rows(
        self, copies: Array, seats: Array, observations: Array, masks: Array | None
    ) -> tuple[Array, Array]:
        rows = np.zeros(len(copies), self._kind)
        rows["sight"], memory = self._guide.look(observations, self._memory[copies, seats], seats)
        rows["legal"] = self._guide.moves.legal(masks, len(rows))
        return rows, memory

    def _record(self, turn: Turn, rows: Array, memory: Array, moves: Array) -> None:
        rows["move"] = moves
        self._memory[turn.copies, turn.seats] = self._guide.remember(memory, moves)
        self._recorder.add(turn.copies, rows)

    def _run_errand(self) -> Errand | None:
        errand, self._errand, settings = self._errand, None, self._settings
        if errand is None or errand.weights is None:
            return None
        if self._reanalyser is None:
            device = find_device(settings.reanalyse_device or settings.actor_device)
            self._reanalyser = Reanalyser(errand.weights, device)
        return self._reanalyser.run(errand)
