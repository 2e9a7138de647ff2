"""Shows episodes in the terminal as they are played."""

import sys
import time

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.player import Analysable
from randori.collect.runner import Decision, EnvRunner
from randori.envs import terminal
from randori.evaluation.games import Games, StepObserver
from randori.players.human import HumanPlayer
from randori.players.user import UserPlayer

_MAX_ODDS = 12


class TerminalRenderer(StepObserver):
    """Follows copy 0. Where a person plays, it shows only what they may know, and adds what their
    opponent thought of each move.
    """

    def begin(self, table: EnvRunner, first: int) -> None:
        players = [each.player for each in table.named_players]
        self._people = [n for n, player in enumerate(players) if isinstance(player, HumanPlayer)]
        self._secret = bool(self._people) and table.env.layout.hidden is not False
        self._withheld: list[str] = []
        self._frame_lines = 0
        seats = (f"seat {s}: {table.named_players[n].name}" for s, n in enumerate(table.seating[0]))
        terminal.say(f"\nEpisode {first + 1}; {', '.join(seats)}")
        if not self._people:
            self._draw(table)

    def before(self, table: EnvRunner, decisions: list[Decision]) -> None:
        for turn, choice, named_player in decisions:
            if named_player in self._people or self._frame_lines:
                continue
            for row in np.flatnonzero(turn.copies == 0).tolist():
                rows = np.array([row])
                line = self._move(table, Decision(turn.take(rows), choice.take(rows), named_player))
                (self._withheld.append if self._secret else terminal.say)(line)

    def after(self, table: EnvRunner, decisions: list[Decision], so_far: Games) -> None:
        over = bool(table.step.finished[0]) and so_far.lengths[0] > 0
        if over:
            for line in self._withheld:
                terminal.say(line)
        # One that has restarted by itself has lost its last position.
        if (over and not table.step.alive[0].any()) or not (over or self._people):
            self._draw(table)
        if over:
            paid = ", ".join(f"{value:g}" for value in so_far.returns[0])
            terminal.say(f"{self._verdict(table, so_far)}Returns: {paid}")

    def _draw(self, table: EnvRunner) -> None:
        if not (drawn := terminal.draw(table.env, 0, None)):
            return
        live = sys.stdout.isatty() and not self._people
        if live and isinstance(drawn, terminal.Drawing):  # A film: each frame replaces the last.
            terminal.say(terminal.Drawing("\x1b[F" * self._frame_lines + drawn))
            self._frame_lines = drawn.count("\n") + 1
        else:
            terminal.say(drawn)
        if live:
            time.sleep(1 / getattr(table.env, "frames_per_second", 2))

    def _move(self, table: EnvRunner, decision: Decision) -> str:
        turn, named_player = decision.turn, table.named_players[decision.named_player]
        seat, form = int(turn.seats[0]), turn.group.actions
        action, discrete = table.chosen(0, seat), isinstance(form.space, Discrete)
        name = terminal.action_name(table.env, 0, seat, action) if discrete else None
        line = f"{named_player.name} (seat {seat}) plays {terminal.label(action, name)}"
        if not (self._people and discrete and isinstance(named_player.player, Analysable)):
            return line
        if not isinstance(named_player.player, UserPlayer):
            found = named_player.player.analyse(turn)
            odds, value = found.probabilities[0], found.values[0]
        elif decision.choice.odds is not None:
            odds, value = decision.choice.odds[0], np.nan
        else:
            return line
        shown = sorted(a for a in np.argsort(-odds, kind="stable")[:_MAX_ODDS] if odds[a] > 0)
        listed = "  ".join(f"{a + form.leaves[0].starts}: {odds[a]:.0%}" for a in shown)
        worth = "" if np.isnan(value) else f"   value {value:+.2f}"
        return f"{line}\n  probabilities  {listed}{worth}"

    def _verdict(self, table: EnvRunner, so_far: Games) -> str:
        if len(table.named_players) == 1 or table.env.layout.is_one_team:
            return ""
        if (outcome := so_far.take(slice(1)).outcomes[0]) == 0:
            return "A draw. "
        winner = int(outcome < 0)
        return (
            "You win. "
            if self._people == [winner]
            else f"{table.named_players[winner].name} wins. "
        )
