"""The commands for a game's developer: `play`, `view` and `balance`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from randori.base.text import printable
from randori.cli import options as flag
from randori.cli.output import draw_off_screen, say, table, working

if TYPE_CHECKING:
    from randori.evaluation.balance import Balance

_MAX_LISTED = 12


def play(
    env: flag.Env,
    player: flag.Player,
    seats: Annotated[
        str | None,
        Option("--seats", "--seat", metavar="N,N", help="Your seats; by default each in turn."),
    ] = None,
    games: Annotated[int, flag.whole("Games to play.")] = 1,
    seed: Annotated[int | None, flag.whole("The random seed; by default a new one.")] = None,
    greedy: flag.Greedy = False,
    simulations: flag.Simulations = None,
    perfect_information: Annotated[
        bool | None,
        Option(
            "--perfect-information/--hidden-information",
            help="Whether every player sees the whole state, if the game does not say.",
        ),
    ] = None,
    web: Annotated[bool, Option("--web", help="Play in a browser, on this machine.")] = False,
    port: Annotated[int | None, flag.whole("The page's port; by default 8000.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Where --web saves its games; by default in runs/."),
    ] = None,
    overwrite: flag.Overwrite = False,
    env_args: flag.EnvArgs = None,
    trust_code: flag.TrustCode = False,
) -> None:
    """Play against a player, in the terminal or in a browser."""
    draw_off_screen()
    with working(diverted=False), flag.as_arguments(locals()) as arguments:
        from randori.players.human import PlayerQuitError
        from randori.playtest import play as playing

        try:
            result = playing.play(**arguments)
        except PlayerQuitError:
            print("You left the game.")
            return
    if games > 1 and result is not None and result.opponent is not None:
        print(f"\nYou won {result.wins}, drew {result.draws} and lost {result.losses}.")


def view(
    env: flag.Env,
    records: Annotated[
        Path, Argument(metavar="RECORDS", help="A CSV, TSV or JSON Lines file of games.")
    ],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    player: Annotated[
        str | None, Option("--player", metavar="PLAYER", help="A player to evaluate each move.")
    ] = None,
    games: Annotated[int, flag.whole("Games to show, from the first.")] = 20,
    config: flag.Config = None,
    sets: flag.Sets = None,
    env_args: flag.EnvArgs = None,
    overwrite: flag.Overwrite = False,
    trust_code: flag.TrustCode = False,
    as_json: flag.Json = False,
) -> None:
    """Write one HTML file that steps through recorded games."""
    draw_off_screen()
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.playtest import view as viewing

        viewed = viewing.view(**arguments)
    skipped = f" Rows that were skipped: {len(viewed.skipped):,}." if viewed.skipped else ""
    summary = f"Saved {printable(viewed.path)}, with {viewed.games:,} game(s).{skipped}"
    print(json.dumps(dataclasses.asdict(viewed)) if as_json else summary)


def balance(
    env: flag.Env,
    player: flag.Player,
    games: Annotated[int, flag.whole("Games of self-play. Openings and strengths add more.")] = 200,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="A page to write.")] = None,
    seed: flag.Seed = 0,
    simulations: flag.Simulations = None,
    max_steps: flag.MaxSteps = None,
    env_args: flag.EnvArgs = None,
    overwrite: flag.Overwrite = False,
    trust_code: flag.TrustCode = False,
    as_json: flag.Json = False,
) -> None:
    """Measure whether a game is fair, from a strong player's games against itself."""
    with working(), flag.as_arguments(locals()) as arguments:
        from randori.playtest import balance as balancing

        found = balancing.balance(**arguments, progress=say)
    print(json.dumps(dataclasses.asdict(found)) if as_json else _balance_tables(found))


def _balance_tables(found: "Balance") -> str:
    def percent(share: float | None) -> str:
        return "" if share is None else f"{share:.1%}"

    def interval(ends: tuple[float, float] | None) -> str:
        return " to ".join(map(percent, ends or ()))

    seats = [
        [
            s.seat,
            percent(s.score),
            interval(s.score_ci95),
            s.wins,
            s.draws,
            s.losses,
            f"{s.return_mean:.3g}",
        ]
        for s in found.seats
    ]
    ranked = sorted(found.openings, key=lambda each: -each.score)
    openings = [
        [o.name or o.action, o.seat, percent(o.score), interval(o.score_ci95), o.games]
        for o in ranked
    ]
    if len(openings) > _MAX_LISTED:  # The best and the worst.
        openings[_MAX_LISTED // 2 : -_MAX_LISTED // 2] = [["...", "", "", "", ""]]
    strengths = [
        [f"{s.strength:g}", percent(s.score), interval(s.score_ci95), percent(s.seat_scores[0])]
        for s in found.strengths
    ]
    lines = [
        f"{found.player} played {found.games:,} games, of which {found.distinct_games:,} differed.",
        f"Draws: {percent(found.draw_share)}. Length: {found.length_mean:.1f} on average, from "
        f"{min(found.lengths):,} to {max(found.lengths):,}.",
        *([f"Cut short: {found.unfinished:,}."] if found.unfinished else []),
    ]
    for verdict in "never", "always":
        names = [str(use.name or use.action) for use in found.actions if use.verdict == verdict]
        more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
        lines.append(f"{verdict.title()} chosen: {', '.join(names[:_MAX_LISTED]) or 'none'}{more}.")
    return "\n\n".join(
        [
            table([["seat", "score", "95% interval", "wins", "draws", "losses", "return"], *seats]),
            table([["opening", "seat", "score", "95% interval", "games"], *openings]),
            table([["strength", "against the one below", "95% interval", "seat 0"], *strengths]),
            "\n".join(map(printable, lines)),
        ]
    )
