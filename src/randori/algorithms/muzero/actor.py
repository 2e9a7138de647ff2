"""Plays by search, and records the games."""

from dataclasses import dataclass

import numpy as np

from randori.agents.player import ActInput, ActOutput, NamedPlayer
from randori.agents.search_agent import SearchAgent
from randori.algorithms.muzero.episodes import GameRecorder, row_type
from randori.algorithms.muzero.reanalyse import Reanalyser, ReanalyseTask
from randori.algorithms.muzero.requirements import (
    at_once,
    only_group,
    require_supported,
    symmetries_for,
)
from randori.algorithms.muzero.settings import AlphaZeroSettings, MuZeroSettings
from randori.base.memory import Need, require_memory
from randori.base.types import Array, State
from randori.buffers.replay import Episodes
from randori.collect.actor import Context, Fragment, require_opponent
from randori.collect.episode_stats import EpisodeTracker
from randori.collect.lineups import against
from randori.collect.runner import EnvRunner
from randori.envs.env import Env, SeatGroup, Step
from randori.envs.reward_components import RewardWeights
from randori.envs.symmetries import Symmetries
from randori.maths.sampling import draw_from, uniforms
from randori.nets.network import find_device


@dataclass(frozen=True)
class SelfPlayData:
    """A fragment's experience."""

    items: Episodes
    steps: int
    values: Array  # [search] to the mover
    depths: Array  # [search]
    symmetries: Symmetries | None
    actor_task: ReanalyseTask | None  # One that it has done.


class SearchActor:
    """It is also the player in its own seats.

    It keeps the agent's memory for every seat itself, since it records the opponent's turns too.
    """

    memory_size = 0

    def __init__(
        self, env: Env, settings: MuZeroSettings | AlphaZeroSettings, context: Context
    ) -> None:
        require_supported(env, settings.dynamics, settings.perfect_information)
        require_opponent(settings.seats, context)
        self._settings, self._style = settings, settings.style()
        self._agent = SearchAgent(only_group(env.layout), settings.design(), self._style)
        self._guide = guide = self._agent.guide
        guide.network.to(find_device(settings.actor_device))
        self._agent.require_room(self._style)
        named_players, lineups = [NamedPlayer("in training", self)], None
        if context.opponent is not None:
            named_players.append(context.opponent)
            lineups = against(env.layout, named_players, settings.seats)
        self._table = EnvRunner(env, named_players, lineups)
        self._tally = EpisodeTracker(self._table, context.measure)
        self._weigh = RewardWeights(env.layout, settings.reward_weights)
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
        self._errand: ReanalyseTask | None = None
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

    def assign(self, actor_task: ReanalyseTask) -> None:
        self._errand = actor_task

    def collect(self) -> Fragment[SelfPlayData]:
        table, self._searches = self._table, [(np.zeros(0), np.zeros(0, np.intp))]
        for _ in range(self._settings.rollout):
            if (table.step.acting.sum(axis=1) > 1).any():
                raise at_once()
            decisions = table.choose()
            for turn, choice, named_player in decisions:
                if named_player > 0:
                    self._watch(turn, choice)
            self._tally.decide(decisions)
            step = table.advance()
            self._tally.observe(step)
            self._observe(self._weigh(step))
        report = self._tally.report()
        values, depths = map(np.concatenate, zip(*self._searches, strict=True))
        items, actor_task = self._recorder.take(), self._run_errand()
        return Fragment(
            SelfPlayData(items, report.steps, values, depths, self._symmetries, actor_task), report
        )

    def check_fit(self, group: SeatGroup) -> None:
        """It was made for these seats."""

    def choose(self, turn: ActInput) -> ActOutput:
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
        return ActOutput(self._guide.moves.actions(moves), turn.memory)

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

    def _watch(self, turn: ActInput, choice: ActOutput) -> None:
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

    def _record(self, turn: ActInput, rows: Array, memory: Array, moves: Array) -> None:
        rows["move"] = moves
        self._memory[turn.copies, turn.seats] = self._guide.remember(memory, moves)
        self._recorder.add(turn.copies, rows)

    def _run_errand(self) -> ReanalyseTask | None:
        actor_task, self._errand, settings = self._errand, None, self._settings
        if actor_task is None or actor_task.weights is None:
            return None
        if self._reanalyser is None:
            device = find_device(settings.reanalyse_device or settings.actor_device)
            self._reanalyser = Reanalyser(actor_task.weights, device)
        return self._reanalyser.run(actor_task)
