"""The span of a run's schedules, where `schedule_steps` was not given: the run that was asked for.

- A limit of steps is the span. With none, the `budget` is.
- A limit of seconds is turned into steps by the measured speed, once a tenth of the time has gone.
- A further limit lengthens the span, so the learning rate rises again and learning goes on.
- A run that is lengthened again and again is being trained in slices, and would spend them all at
  the end of its schedules. From the third time on, the span is at least the `budget`.
"""

import math

from randori.base.types import State
from randori.storage.run import SpanRecord
from randori.training.limits import Limits

_SETTLING_SHARE = 0.1  # Of the seconds that were asked for.
_SLICES = 4  # The number of limits that show a run to be trained in slices.


class ScheduleSpan:
    """The decider of one run's span. It keeps `record` up to date."""

    def __init__(self, record: SpanRecord) -> None:
        self._record = record
        self._first: tuple[int, float] | None = None  # The steps and seconds that speed is from.
        self._is_estimated = False

    def for_limits(self, limits: Limits, result: State, span: int, budget: int) -> int:
        """The span under `limits`, for a run that stands at `result` with this `span`."""
        record, done = self._record, result["steps"]
        self._first, self._is_estimated = None, False
        if limits.seconds is not None and limits.seconds > (record.seconds or 0):
            record.seconds, record.settles_at = limits.seconds, result["seconds"]
            record.settles_at += _SETTLING_SHARE * (limits.seconds - result["seconds"])
        elif limits.seconds is None:
            record.settles_at = None
        if limits.steps is None:
            return span if record.limits else budget
        steps = math.ceil(limits.steps)
        if record.limits and (steps <= span or steps <= done or limits.seconds is not None):
            return span
        record.limits += limits.seconds is None
        return max(steps, budget) if record.limits >= _SLICES else steps

    def after(self, result: State, limits: Limits, budget: int) -> int | None:
        """A new span, if the iteration that gave `result` has shown one for a limit of seconds."""
        record, steps, seconds = self._record, result["steps"], result["seconds"]
        if record.settles_at is None or limits.seconds is None:
            return None
        if self._first is None:  # That iteration may have been compiling.
            self._first = steps, seconds
            record.settles_at = max(record.settles_at, seconds + (limits.seconds - seconds) / 20)
            return None
        is_final = seconds >= record.settles_at
        if self._is_estimated and not is_final:
            return None
        rate = (steps - self._first[0]) / max(seconds - self._first[1], 1e-9)
        span = math.ceil(min(steps + rate * max(limits.seconds - seconds, 0), limits.steps or 1e15))
        if not is_final:  # A rough span will do until then. Learning may not even have begun.
            self._first, self._is_estimated = (steps, seconds), True
            return span
        record.settles_at = None
        record.limits += 1
        return max(span, budget) if record.limits >= _SLICES else span
