"""A progress bar for `Trainer.fit` in a notebook."""

import contextlib
import html
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from randori.base.text import format_number
from randori.base.types import State

_REFRESH_SECONDS = 0.25


@contextlib.contextmanager
def progress_bar(share_done: Callable[[State], float | None]) -> Iterator[Callable[[State], None]]:
    """A function to call with each result. Outside a notebook it does nothing."""
    ipython: Any = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        yield lambda result: None
        return
    handle = ipython.display.display({"text/plain": "Training."}, raw=True, display_id=True)
    latest: State | None = None
    shown_at = -math.inf

    def draw(result: State) -> None:
        text = f"{result['steps']:,} steps in {result['seconds']:,.0f} s"
        if result["return_mean"] is not None and not result["self_play"]:
            text += f", return {format_number(result['return_mean'])}"
        if isinstance(evaluated := result["score"], float) and result["evaluation"]:
            text += f", in evaluation {format_number(evaluated)}"
        share = share_done(result)
        value = "" if share is None else f' value="{min(share, 1):.3f}"'
        bar = f"<progress{value}></progress> {html.escape(text)}"
        handle.update({"text/html": bar, "text/plain": text}, raw=True)

    def show(result: State) -> None:
        nonlocal latest, shown_at
        latest = result
        if time.monotonic() > shown_at + _REFRESH_SECONDS:
            shown_at = time.monotonic()
            draw(result)

    try:
        yield show
    finally:
        if latest is not None:
            draw(latest)
