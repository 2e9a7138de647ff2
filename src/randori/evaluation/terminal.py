"""The display of episodes in the terminal as they are played."""

import sys
import time

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.player import Analysable
from randori.collect.runner import Decision, EnvRunner
from randori.envs import terminal
from randori.envs.action_names import action_name
from randori.envs.env import Presentable
from randori.evaluation.games import GameResults, StepObserver
from randori.players.human import HumanPlayer
from randori.players.user import UserPlayer

_MAX_PROBS = 12


class TerminalRenderer(StepObserver):
    """An observer that draws copy 0.

    Where a person plays, it shows only what they may know, and adds their opponent's probabilities
    and value for each move.
    """

    def begin(self, runner: EnvRunner, first: int) -> None:
        players = [each.player for each in runner.named_players]
        self._humans = [n for n, player in enumerate(players) if isinstance(player, HumanPlayer)]
        self._secret = bool(self._humans) and runner.env.layout.hidden is not False
        self._withheld: list[str] = []
        self._frame_lines = 0
        seats = (
            f"seat {s}: {runner.named_players[n].name}" for s, n in enumerate(runner.seating[0])
        )
        self._people = [player for player in players if isinstance(player, HumanPlayer)]
        if not self._is_repeating:
            terminal.say(f"\nEpisode {first + 1}; {', '.join(seats)}")
        if not self._humans:
            self._draw(runner)

    @property
    def _is_repeating(self) -> bool:
        return any(person.is_repeating for person in self._people)

    def before(self, runner: EnvRunner, decisions: list[Decision]) -> None:
        for turn, choice, player_index in decisions:
            if player_index in self._humans or self._frame_lines:
                continue
            for row in np.flatnonzero(turn.copies == 0).tolist():
                rows = np.array([row])
                decision = Decision(turn.take(rows), choice.take(rows), player_index)
                line = self._describe_move(runner, decision)
                if self._secret:  # Even a public move's probabilities would show the cards.
                    self._withheld.append(line)
                    line = line.partition("\n")[0] if self._is_public(runner, decision) else ""
                if line and not self._is_repeating:
                    terminal.say(line)

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        over = bool(runner.step.finished[0]) and so_far.lengths[0] > 0
        if over:
            for line in self._withheld:
                terminal.say(line)
        # One that has restarted by itself has lost its last position.
        if (over and not runner.step.alive[0].any()) or not (over or self._humans):
            self._draw(runner)
        if over:
            returns = ", ".join(f"{value:g}" for value in so_far.returns[0])
            terminal.say(f"{self._verdict(runner, so_far)}Returns: {returns}")

    def _is_public(self, runner: EnvRunner, decision: Decision) -> bool:
        env, action = runner.env, runner.chosen(0, int(decision.turn.seats[0]))
        viewers = np.flatnonzero(np.isin(runner.seating[0], self._humans)).tolist()
        is_alone = runner.step.acting[0].sum() == 1
        return bool(
            is_alone
            and isinstance(env, Presentable)
            and any(env.is_public(0, action, viewer) for viewer in viewers)
        )

    def _draw(self, runner: EnvRunner) -> None:
        if not (drawn := terminal.draw(runner.env, 0, None)):
            return
        live = sys.stdout.isatty() and not self._humans
        if live and isinstance(
            drawn, terminal.Drawing
        ):  # An animation: each frame replaces the last.
            terminal.say(terminal.Drawing("\x1b[F" * self._frame_lines + drawn))
            self._frame_lines = drawn.count("\n") + 1
        else:
            terminal.say(drawn)
        if live:
            time.sleep(1 / getattr(runner.env, "frames_per_second", 2))

    def _describe_move(self, runner: EnvRunner, decision: Decision) -> str:
        turn = decision.turn
        named_player = runner.named_players[decision.player_index]
        seat = int(turn.seats[0])
        action_spec = turn.group.actions
        action = runner.chosen(0, seat)
        discrete = isinstance(action_spec.space, Discrete)
        name = action_name(runner.env, 0, seat, action) if discrete else None
        line = f"{named_player.name} (seat {seat}) plays {terminal.label(action, name)}"
        if not (self._humans and discrete and isinstance(named_player.player, Analysable)):
            return line
        if not isinstance(named_player.player, UserPlayer):
            analysis = named_player.player.analyse(turn)
            probs, value = analysis.probabilities[0], analysis.values[0]
        elif decision.choice.probs is not None:
            probs, value = decision.choice.probs[0], np.nan
        else:
            return line
        shown = sorted(a for a in np.argsort(-probs, kind="stable")[:_MAX_PROBS] if probs[a] > 0)
        numbers = [int(a + action_spec.leaves[0].starts) for a in shown]
        labels = [action_name(runner.env, 0, seat, each) or each for each in numbers]
        pairs = zip(labels, probs[shown], strict=True)
        listed = "  ".join(f"{label}: {prob:.0%}" for label, prob in pairs)
        value_text = "" if np.isnan(value) else f"   value {value:+.2f}"
        return f"{line}\n  probabilities  {listed}{value_text}"

    def _verdict(self, runner: EnvRunner, so_far: GameResults) -> str:
        if len(runner.named_players) == 1 or runner.env.layout.is_one_team:
            return ""
        if (outcome := so_far.take(slice(1)).outcomes[0]) == 0:
            return "A draw. "
        winner = int(outcome < 0)
        if self._humans == [winner]:
            return "You win. "
        return f"{runner.named_players[winner].name} wins. "
