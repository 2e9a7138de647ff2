"""The tables that commands print for people."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from randori.cli.output import figure, table

if TYPE_CHECKING:
    from randori.evaluation.checkup import Checkup
    from randori.evaluation.episodes import Evaluation


def evaluations(results: Sequence["Evaluation"]) -> str:
    """A row for each player."""
    names = list(dict.fromkeys(name for each in results for name in each.metrics))
    rows = [["player", "episodes", "return", "95% interval", "length", *names]]
    for each in results:
        interval = " to ".join(map(figure, each.return_ci95)) if each.episodes > 1 else "-"
        mean, length = figure(each.return_mean), figure(each.length_mean)
        own = [figure(each.metrics.get(name)) for name in names]
        rows.append([each.player, str(each.episodes), mean, interval, length, *own])
    return table(rows)


def checkup(found: "Checkup") -> str:
    """The facts, then the notes and problems."""
    rows = []
    if found.observation_space is not None:
        share = "" if found.legal_share is None else f", {found.legal_share:.0%} legal on average"
        rows += [["observations", found.observation_space], ["actions", found.action_space or ""]]
        rows.append(["masks", f"{found.masks}{share}" if found.masks else "none"])
    if found.steps_per_second is not None:
        rows.append(["speed", f"{figure(found.steps_per_second)} steps/s for one copy"])
    if found.episodes:
        means = f"length {figure(found.length_mean)}, return {figure(found.return_mean)}"
        rows.append(["random play", f"{found.episodes:,} episodes, mean {means}"])
    remarks = [f"Note: {text}" for text in found.notes]
    remarks += [f"Problem: {text}" for text in found.problems] or ["No problem was found."]
    wrapped = [textwrap.fill(remark, 100, subsequent_indent="  ") for remark in remarks]
    return "\n".join([*[table(rows), ""] * bool(rows), *wrapped])
