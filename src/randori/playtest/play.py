"""The `play` function: a person's games against a player, in the terminal or in a browser."""

import contextlib
import datetime
import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from randori.api.evaluate import MAX_EPISODES
from randori.base.errors import UsageError, brief, needs_extra, whole_number
from randori.base.paths import user_path
from randori.datasets import tables
from randori.evaluation.episodes import Evaluation
from randori.maths.rng import MAX_SEED
from randori.playtest import pages
from randori.playtest.terminal_game import play_in_terminal, with_information
from randori.playtest.web_game import WebGame
from randori.registry import environments
from randori.registry.env_arguments import arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_with_simulations
from randori.storage.outputs import Output

_PORT = 8000

log = logging.getLogger(__name__)


def play(
    env: EnvLike,
    player: PlayerLike,
    *,
    seats: Sequence[int] | None = None,
    games: int = 1,
    seed: int | None = None,
    greedy: bool = False,
    simulations: int | None = None,
    perfect_information: bool | None = None,
    web: bool = False,
    port: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    env_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Evaluation | None:
    """Play against `player`, in `seats` or else in each seat in turn, and return the results.

    With `web`, serve a page on this machine's `port` until Ctrl-C, and save its games in `out`.
    `perfect_information` answers for a game that does not say whether it hides anything.
    """
    seed = secrets.randbits(63) if seed is None else whole_number("seed", seed, 0, MAX_SEED)
    games = whole_number("games", games, most=MAX_EPISODES)
    if not web and (port is not None or out is not None):
        raise UsageError(
            "--port and --out are for --web. To keep games from the terminal, use `randori record "
            "ENV human --opponent PLAYER`."
        )
    if web and games > 1:
        raise UsageError("The page has a button for a new game. Leave --games out.")
    opponent = find_with_simulations(player, simulations, trust_code)
    arguments = arguments_for(env, env_args, opponent, trust_code=trust_code)
    with contextlib.ExitStack() as stack:
        instance = stack.enter_context(
            environments.opened_to_play(env, 1, arguments.initial, arguments.changes, shown=True)
        )
        if instance.layout.seats > 1:
            instance.layout = with_information(instance.layout, perfect_information)
        if not web:
            return play_in_terminal(instance, opponent, games, seed, greedy, seats)

        if instance.layout.seats == 1 or opponent.is_human:
            raise UsageError("--web is for one person against a player, in a game for two or more.")
        with needs_extra("serve", "Playing in a browser"):
            from randori.playtest.web_app import build_app
            from randori.serving.server import Server
        server = Server("127.0.0.1", _PORT if port is None else port)
        stack.callback(server.close)
        output = _records_output(out, overwrite)
        game = WebGame(instance, opponent, greedy, seats, seed, output)
        page = pages.render("play", "board.js", "play.js", title=pages.title_of(env))
        greeting = f"Play at {server.url} . Games are saved in {output.path}. Ctrl-C stops."
        server.run(build_app(game, page), greeting, page="/")
    return None


def _records_output(out: str | os.PathLike[str] | None, overwrite: bool) -> Output:
    stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
    path = Path("runs", f"games-{stamp}.jsonl") if out is None else user_path(out)
    if path.suffix.lower() not in tables.SUFFIXES:
        raise UsageError(f"--out takes a .jsonl, .csv or .tsv file, not {brief(str(path))}.")
    return Output(path, overwrite, is_data=True)
