"""The display of training's progress: one live line on a terminal, and plain lines elsewhere."""

import collections
import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from randori.base import watchdog
from randori.base.text import format_number, printable
from randori.base.types import State
from randori.cli.output import say
from randori.cli.summaries import (
    describe_imitation,
    describe_returns,
    describe_standings,
    describe_strength,
)

_LINE_SECONDS = 1.0  # The first gap between plain lines. It widens as the run goes on.
_MAX_LINE_SECONDS = 30.0
_MAX_SECONDS_LEFT = 1e8  # A limit that is so far off is not what will end the run.
_RECENT_ITERATIONS = 20  # From which the time left is judged.


@contextlib.contextmanager
def progress(share_done: Callable[[State], float | None]) -> Iterator[Callable[[State], None]]:
    """A function to call with each result. `share_done` says how far along a result is."""
    recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=_RECENT_ITERATIONS)
    evaluated: list[str] = []  # The latest evaluation.

    def describe(result: State) -> tuple[float | None, str]:
        parts = [f"steps {result['steps']:,}", f"{result['steps_per_second']:,.0f}/s"]
        if "epoch" in result:
            parts += [f"epoch {result['epoch']:.1f}", describe_imitation(result)]
        elif "standings" in result:
            parts.append(describe_standings(result))
        else:
            # In self-play the sides' returns cancel, however strong the agent is.
            games = f"games {result['episodes']:,}"
            parts.append(games if result["self_play"] else describe_returns(result))
            if "validation_loss" in result:
                parts.append(describe_imitation(result))
        if "imagined_steps" in result:
            parts.append(f"imagined {result['imagined_steps']:,}")
        if result["healthy_workers"] or result["worker_restarts"]:
            parts.append(f"workers {result['healthy_workers']}")
        if result["stage"] is not None:
            parts.insert(0, f"stage {result['stage']}")
        if result["evaluation"] is not None:
            evaluated[:] = filter(None, [describe_evaluation(result["evaluation"])])
        parts += evaluated
        if (share := share_done(result)) is not None:
            recent.append((result["seconds"], share))
            seconds, gain = (now - then for now, then in zip(recent[-1], recent[0], strict=True))
            if gain > 0:
                if (left := max(1 - share, 0) * seconds / gain) > _MAX_SECONDS_LEFT:
                    return None, "  ".join(parts)
                parts.append(f"{datetime.timedelta(seconds=round(left))} left")
        return share, "  ".join(parts)

    console = Console(file=sys.stderr)
    display = _live(console) if sys.stderr.isatty() and not console.is_dumb_terminal else _lines()
    with display as show:
        yield lambda result: show(*describe(result))


def describe_evaluation(evaluation: State) -> str:
    """An evaluation in a few words. An evaluator's may have any keys."""
    if {"opponent", "wins", "losses", "episodes"} <= evaluation.keys():
        return describe_strength(evaluation)
    numbers = {name: value for name, value in evaluation.items() if isinstance(value, float)}
    if {"return_mean", "difference"} <= numbers.keys():
        mean = format_number(numbers["return_mean"])
        return f"eval {mean} ({numbers['difference']:+.4g} on the baseline)"
    if "return_mean" in numbers:
        return f"eval {format_number(numbers['return_mean'])}"
    return "  ".join(
        f"eval {printable(k)} {format_number(v)}" for k, v in list(numbers.items())[:2]
    )


@contextlib.contextmanager
def _live(console: Console) -> Iterator[Callable[[float | None, str], None]]:
    latest: tuple[float | None, str] = None, ""

    def show(share: float | None, text: str) -> None:
        nonlocal latest
        latest = share, text
        if not live.is_started:
            shown.enter_context(live).refresh()

    def render() -> Table:
        share, text = latest
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(None if share is None else 1, share or 0, width=16), Text(text))
        return row

    live = Live(console=console, get_renderable=render, refresh_per_second=5)
    with contextlib.ExitStack() as shown:
        shown.enter_context(watchdog.before_exit(live.stop))
        yield show


@contextlib.contextmanager
def _lines() -> Iterator[Callable[[float | None, str], None]]:
    began = due = time.monotonic()
    pending = None

    def show(share: float | None, text: str) -> None:
        nonlocal due, pending
        pending = text
        if (now := time.monotonic()) >= due:
            say(text)
            pending = None
            due = now + min(_LINE_SECONDS + (now - began) / 10, _MAX_LINE_SECONDS)

    try:
        yield show
    finally:
        if pending is not None:
            say(pending)
