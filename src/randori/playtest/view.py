"""The `view` function: recorded games as one HTML file that steps through them."""

import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2.utils import htmlsafe_json_dumps

from randori.agents.dispatch import analyse
from randori.agents.player import NamedPlayer
from randori.base.errors import UsageError, whole_number
from randori.base.paths import user_path
from randori.base.settings import gather_dotted, validated
from randori.base.types import State
from randori.collect.runner import require_fit
from randori.datasets.cells import GameRecord
from randori.datasets.record_reading import Replayer, chunks_of
from randori.datasets.record_writing import winner_of
from randori.datasets.settings import ExtractionSettings
from randori.envs.action_names import action_named
from randori.envs.env import Env
from randori.evaluation.playthrough import Playthrough
from randori.playtest import pages
from randori.playtest.frames import frame_of
from randori.registry import environments
from randori.registry.configs import ConfigLike, read_config
from randori.registry.env_arguments import arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_player
from randori.registry.references import find_function

MAX_GAMES = 1000
_MAX_BYTES = 50_000_000
_MAX_RANKED = 8  # Of the agent's moves in one position.
_MAX_BAD_ROWS = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Viewed:
    """What the page holds."""

    path: str
    games: int
    skipped: list[str]  # The rows that are no game, each with the reason.


def view(
    env: EnvLike,
    records: str | os.PathLike[str],
    config: ConfigLike = None,
    *,
    out: str | os.PathLike[str],
    player: PlayerLike | None = None,
    games: int = 20,
    env_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
) -> Viewed:
    """Write a page of the first `games` games in `records`, a CSV, TSV or JSON Lines file.

    A `player` evaluates each move. `config` holds the settings of extraction, as in `extract`.
    """
    count = whole_number("games", games, most=MAX_GAMES)
    values = gather_dotted(read_config(config))
    settings = validated(ExtractionSettings, values, "setting of extraction")
    path = user_path(records)
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Give a .csv, .tsv or .jsonl file of games.")
    spec = None if player is None else find_player(player, trust_code)
    if spec is not None and spec.is_human:
        raise UsageError("`human` cannot evaluate moves. Name an agent or a search.")
    output = pages.page_output(out, "view", overwrite)
    arguments = arguments_for(env, env_args, spec, trust_code=trust_code)
    shown: list[State] = []
    skipped: list[str] = []
    size = 0
    with environments.opened_to_play(
        env, 1, arguments.initial, arguments.changes, shown=True
    ) as instance:
        evaluator = None if spec is None else spec.seat(instance)
        for line, record in _valid_games(instance, path, settings, skipped):
            if len(shown) == count or size > _MAX_BYTES:
                limit = "Ask for more with --games" if len(shown) == count else "It is full"
                log.warning("The page has only the first %s games. %s.", len(shown), limit)
                break
            shown.append({"row": line, **_replayed(instance, record, evaluator)})
            size += len(json.dumps(shown[-1]))
    if not shown:
        raise UsageError(f"{path} has no game that can be played. {' '.join(skipped[:1])}".strip())
    for problem in skipped[:3]:
        log.warning("Skipped in %s: %s", path, problem)
    data = htmlsafe_json_dumps({"games": shown, "player": spec and spec.name})
    values = {"title": pages.title_of(env), "source": path.name, "skipped": skipped, "data": data}
    output.write(pages.render("view", "board.js", "view.js", **values))
    return Viewed(str(output.path), len(shown), skipped)


def _valid_games(
    env: Env, path: Path, settings: ExtractionSettings, skipped: list[str]
) -> Iterator[tuple[int, GameRecord]]:
    """Each row's line and game, checked as for cloning. The others are added to `skipped`."""
    converters = {v: find_function("converters", f) for v, f in settings.converters.items()}
    replayer = Replayer(env, env.layout, settings, converters)
    for chunk in chunks_of(path, 0, env.layout, settings):
        for row in chunk.rows:
            found = replayer.checked(chunk._replace(rows=[row]))
            if isinstance(found, str):
                skipped.append(f"Row {row.line}: {found}.")
            else:
                yield row.line, found
            if len(skipped) == _MAX_BAD_ROWS:
                log.warning(
                    "%s is read only up to row %s, since %s of its rows are no game.",
                    path,
                    row.line,
                    _MAX_BAD_ROWS,
                )
                return


def _replayed(env: Env, record: GameRecord, evaluator: NamedPlayer | None) -> State:
    game = Playthrough(env, record.seed or 0, 0)
    frames, analyses = [frame_of(game, None)], []
    for action, name in itertools.zip_longest(record.actions, record.names):
        if name is not None:
            action = action_named(name, {each: game.name_of(each) for each in game.state.legal()})
        analyses.append(evaluator and _analysis(game, evaluator, action))
        game.play(action)
        frames.append(frame_of(game, None) or frames[-1])
    for board in (frame["board"] for frame in frames if "board" in frame):
        board["clicks"] = []  # No one moves here.
    moves = [
        {"seat": move.seat, "name": move.name, "chance": move.chance, "analysis": analysis}
        for move, analysis in zip(game.moves, analyses, strict=True)
    ]
    returns, result = game.state.returns, "Unfinished"
    if game.is_over:
        winner = winner_of(returns, env.layout)
        result = "Draw" if winner == "draw" else f"Seat {winner} wins"
        result = f"Return {returns.sum():g}" if env.layout.is_one_team else result
    elif record.winner or record.result:  # Someone resigned, or they agreed on a draw.
        claim = f"winner {record.winner}" if record.winner else f"result {record.result}"
        result = f"Ended early, {claim}"
    return {"frames": frames, "moves": moves, "result": result}


def _analysis(game: Playthrough, evaluator: NamedPlayer, played: int) -> State | None:
    """The evaluator's value and ranking of moves, before the one that was `played`."""
    seat = game.state.mover()
    try:
        require_fit(evaluator, game.env.layout.group_of(seat), [seat])
    except UsageError:
        if game.env.layout.seats == 1 or not getattr(evaluator.player, "groups", None):
            raise
        if any(seat in group.seats for group in evaluator.player.groups):  # type: ignore[attr-defined]
            raise
        return None  # It plays only other seats.
    turn = game.turn_for(evaluator)
    found = analyse(evaluator, turn)
    first, probs = int(turn.group.actions.leaves[0].starts), found.probabilities[0]
    ranked = [a for a in np.argsort(-probs, kind="stable")[:_MAX_RANKED].tolist() if probs[a] > 0]
    value = float(found.values[0])
    return {
        "value": None if math.isnan(value) else round(value, 3),
        "played": round(float(probs[played - first]), 4),
        "ranking": [
            {"name": game.name_of(a + first), "probability": round(float(probs[a]), 4)}
            for a in ranked
        ],
    }
