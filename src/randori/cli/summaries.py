"""The tables and sentences that commands print for people."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from randori.base.secrets import scrubbed
from randori.base.text import format_number, listed, printable
from randori.cli.output import say, table

if TYPE_CHECKING:
    from randori.api.evaluate_many import Comparison
    from randori.evaluation.analysis import PositionAnalysis
    from randori.evaluation.arena import Pair, Standings
    from randori.evaluation.env_check import Checkup
    from randori.evaluation.episodes import Evaluation
    from randori.training.best_response import Exploitability

_MAX_SEATS, _MAX_ACTIONS = 4, 12  # To list in one line.
_MAX_LEADERS = 3


def describe_returns(result: dict[str, Any]) -> str:
    """A training result's mean return. In self-play it may always be 0, so seats are added."""
    seats = [each["return_mean"] for each in result["seats"].values()]
    text = f"return {format_number(result['return_mean'])}"
    return f"{text} (by seat {_by_seat(seats)})" if 1 < len(seats) <= _MAX_SEATS else text


def describe_imitation(result: dict[str, Any], prefix: str = "") -> str:
    """A clone's agreement with the data or the teacher, on held-out frames."""
    stem = f"{prefix}validation_"
    if result.get(f"{stem}loss") is None:
        return f"loss {format_number(result.get('policy_loss'))}"
    parts = [f"validation loss {format_number(result[f'{stem}loss'])}"]
    if (accuracy := result.get(f"{stem}accuracy")) is not None:
        parts.append(f"accuracy {accuracy:.1%}")
    if (error := result.get(f"{stem}action_error")) is not None:
        parts.append(f"action error {format_number(error)}")
    return ", ".join(parts)


def describe_strength(evaluation: dict[str, Any]) -> str:
    """An evaluation against an opponent."""
    wins, losses = (evaluation[name] / evaluation["episodes"] for name in ("wins", "losses"))
    name = printable(str(evaluation["opponent"])[-30:])
    mean = format_number(evaluation.get("return_mean"))
    return f"against {name}: {mean}, wins {wins:.0%}, loses {losses:.0%}"


def describe_standings(result: dict[str, Any]) -> str:
    """The size of a league, and its leaders by Elo."""
    rated = [row for row in result["standings"] if row["elo"] is not None]
    leaders = ", ".join(f"{row['player']} {row['elo']:.0f}" for row in rated[:_MAX_LEADERS])
    text = f"members {result['members']}"
    return f"{text}  Elo {leaders}" if rated else text


def counter(players: int) -> Callable[["Evaluation"], None]:
    """A callback that reports the progress of an evaluation of many players."""
    done = itertools.count(1)

    def show(each: "Evaluation") -> None:
        if players > 3:
            say(
                f"{next(done)} of {players}  {printable(each.player)}  "
                f"{format_number(each.return_mean)}"
            )

    return show


def evaluations(result: "Comparison") -> str:
    """A row for each player, then the task, and a line for each group of like runs."""
    results = result.results
    names = list(dict.fromkeys(name for each in results for name in each.metrics))
    outcomes = ["wins", "draws", "losses"] if any(each.opponent for each in results) else []
    has_seats = any(1 < len(each.seat_returns) <= _MAX_SEATS for each in results)
    seats = ["by seat"] if has_seats else []
    rows = [["player", "episodes", "return", "95% interval", "length", *outcomes, *seats, *names]]
    has_successes = any(each.success_rate is not None for each in results)
    has_baseline = any(each.baseline for each in results)
    rows[0] += ["success"] if has_successes else []
    rows[0] += ["difference", "its 95% interval"] if has_baseline else []
    for each in results:
        interval = _interval(each.return_ci95)
        row = [each.player, str(each.episodes), format_number(each.return_mean), interval]
        row += [format_number(each.length_mean), *(getattr(each, name) for name in outcomes)]
        if has_seats:
            row.append(_by_seat(each.seat_returns))
        row += [format_number(each.metrics.get(name)) for name in names]
        if has_successes:
            row.append(f"{each.success_rate or 0:.1%}")
        if has_baseline:
            row += [format_number(each.difference), _interval(each.difference_ci95)]
        rows.append(row)
    lines = [f"Environment arguments: {listed(r.env_args)}" for r in results[:1] if r.env_args]
    for each in results[:1] if has_baseline else ():
        lines.append(
            f"The baseline {each.baseline} has a return of {format_number(each.baseline_mean)}."
        )
    means = {each.player: each.return_mean for each in results}
    for group in result.groups:
        which = "" if result.across_runs else f" like {group.players[0]}"
        group_means = [means[player] for player in group.players]
        uncertainty = f"95% interval {_interval(group.iqm_ci95)}"
        if group.iqm_ci95 is None:
            ends = min(group_means), max(group_means)
            uncertainty = f"no interval; their means range from {_interval(ends)}"
        lines.append(
            f"Interquartile mean of {group.runs} runs{which}: {format_number(group.iqm)} "
            f"({uncertainty})"
        )
    return "\n\n".join(
        filter(None, [table(rows), _info_table(results), "\n".join(map(printable, lines))])
    )


def _info_table(results: list["Evaluation"]) -> str:
    """Each number in `info`, by episode."""
    rows = [
        [name, *[each.player][: len(results) - 1], *map(format_number, summary.values())]
        for each in (results if len(results) <= _MAX_LEADERS else ())
        for name, summary in list(each.info.items())[:_MAX_ACTIONS]
    ]
    header = ["info", *["player"][: len(results) - 1], "at the end", "episode's sum", "step's mean"]
    return table([header, *sorted(rows, key=lambda row: row[0])]) if rows else ""


def evaluation_notes(result: "Comparison") -> Iterator[str]:
    """The notes that a reader of the results needs."""
    from randori.maths.intervals import MIN_SAMPLES

    if any(each.return_ci95 is None for each in result.results):
        yield f"An interval needs {MIN_SAMPLES} episodes, with returns that vary."
    if result.runs > sum(group.runs for group in result.groups) and result.runs > 1:
        yield "Runs are aggregated only if they have different seeds, and equal settings and steps."
    self_play = [r for r in result.results if r.opponent is None and len(r.seat_returns) > 1]
    if any(max(map(abs, each.returns)) < 1e-9 and any(each.seat_returns) for each in self_play):
        yield "A player filled every seat, so its wins cancel. Give --opponent, or use `arena`."
    for each in (each for each in result.results if each.opening):
        yield printable(f"Games of {each.player} opened with {each.opening} random step(s).")
    if result.failures:
        count = len(result.failures)
        names = ", ".join(map(printable, list(result.failures)[:5]))
        yield f"Error: {count} of {count + len(result.results)} players failed: {names}"


def pair_line(pair: "Pair") -> str:
    """One pair's result."""
    return printable(f"{pair.a} against {pair.b}: {_record(vars(pair))}")


def standings(result: "Standings") -> str:
    """Each pair, then the ratings."""
    rows = [["a", "b", "a's wins-draws-losses", "by a's seat", "a's return", "95% interval"]]
    for pair in result.pairs:
        seats = (f"{','.join(map(str, s['seats']))}: {_record(s)}" for s in pair.by_seat)
        returns = format_number(pair.return_mean), _interval(pair.return_ci95)
        rows.append([pair.a, pair.b, _record(vars(pair)), "  ".join(seats), *returns])
    ratings = [["player", "Elo", "95% interval"]] + [
        [each.player, f"{each.elo:z.0f}", _elo_interval(*each.elo_ci95)] for each in result.ratings
    ]
    notes = [
        printable(f"Games of {pair.a} and {pair.b} opened with {pair.opening} random step(s).")
        for pair in result.pairs
        if pair.opening
    ]
    if unfinished := sum(pair.unfinished for pair in result.pairs):
        notes.append(
            f"--max-steps cut {unfinished:,} game(s), which are scored as they were at that step."
        )
    return "\n\n".join(filter(None, [table(rows), table(ratings), "\n".join(notes)]))


def analyses(result: Sequence["PositionAnalysis"]) -> str:
    """A row for each position. Of very many actions, only the best one's probability is shown."""
    rows: list[list[Any]] = [["position", "seat", "action", "value", "probabilities"]]
    for each in result:
        many = len(each.probabilities) > _MAX_ACTIONS
        probs = [max(each.probabilities)] if many else each.probabilities
        listed = " ".join(f"{p:.2f}" for p in probs)
        if many:
            listed += " at most"
        action = f"{each.action} {each.action_name}" if each.action_name else each.action
        rows.append([each.position, each.seat, action, format_number(each.value), listed])
        if each.principal_line is not None:
            rows[-1] += [
                each.depth,
                " ".join(map(str, each.principal_names or each.principal_line)),
            ]
    if len(rows[-1]) > len(rows[0]):
        rows[0] += ["depth", "principal line"]
    return table(rows)


def exploitability(result: "Exploitability") -> str:
    """The figure, and how far it can be trusted."""
    name = printable(result.player)
    gains = f"By seat: {_by_seat(result.gains)}."
    if result.exact:
        return f"Exploitability of {name}: {result.exploitability:.6f}, exact. {gains}"
    if result.inconclusive:
        return (
            f"Exploitability of {name}: inconclusive. {gains}\nAfter {result.steps:,} steps of "
            "training, the response did not clearly do better than the player itself, which says "
            "nothing of a stronger one. Give it more --steps or --seconds, or more --games."
        )
    uncertainty = "the same in every game"
    if result.exploitability_ci95 is not None:
        uncertainty = f"95% interval {_interval(result.exploitability_ci95)}"
    return (
        f"Exploitability of {name}: at least {format_number(result.exploitability)} "
        f"({uncertainty}). "
        f"{gains}\n"
        f"This is a lower bound: it is what one response gained after {result.steps:,} steps of "
        "training, and a better one may gain more."
    )


def _interval(ends: Sequence[float] | None) -> str:
    return "-" if ends is None else " to ".join(map(format_number, ends))


def _elo_interval(low: float, high: float) -> str:
    if math.isinf(high):
        return "-" if math.isinf(low) else f"{low:z.0f} or more"
    return f"{high:z.0f} or less" if math.isinf(low) else f"{low:z.0f} to {high:z.0f}"


def _by_seat(values: Sequence[float | None]) -> str:
    return " / ".join("-" if value is None else f"{value:z.3g}" for value in values)


def _record(counts: dict[str, Any]) -> str:
    return f"{counts['wins']}-{counts['draws']}-{counts['losses']}"


def checkup(result: "Checkup") -> str:
    """The facts, then the notes and problems."""
    rows = []
    if result.observation_space is not None:
        if len(result.seats) > 1:
            rows.append(["seats", ", ".join(result.seats)])
        if result.teams:
            rows.append(["teams", ", ".join(map(str, result.teams))])
        share = "" if result.legal_share is None else f", {result.legal_share:.0%} legal on average"
        rows += [["observations", result.observation_space], ["actions", result.action_space or ""]]
        if result.state_space:
            rows.append(["global state", result.state_space])
        rows.append(["masks", f"{result.masks}{share}" if result.masks else "none"])
    if result.steps_per_second is not None:
        rows.append(["speed", f"{format_number(result.steps_per_second)} steps/s for one copy"])
    if result.episodes:
        length, mean = format_number(result.length_mean), format_number(result.return_mean)
        means = f"length {length}, return {mean}"
        if result.seat_returns:
            means += f" (by seat {_by_seat(result.seat_returns)})"
        rows.append(["random play", f"{result.episodes:,} episodes, mean {means}"])
    remarks = [f"Note: {text}" for text in result.notes]
    remarks += [f"Problem: {text}" for text in result.problems] or ["No problem was found."]
    remarks = [printable(" ".join(scrubbed(remark).split())) for remark in remarks]
    wrapped = [textwrap.fill(remark, 100, subsequent_indent="  ") for remark in remarks]
    return "\n".join([table(rows), "", *wrapped] if rows else wrapped)
