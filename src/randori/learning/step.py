"""One training step: collect a batch with the learner's weights, then learn from it.

The training loop and a league's workers both train through this function.
"""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from randori.base.threads import cores
from randori.collect.episode_stats import Report
from randori.collect.source import Source
from randori.learning.algorithm import HasActorTasks, Learner, LearnsAhead, Lesson


class StepResult(NamedTuple):
    """What one training step played and learned, and how long each half took."""

    report: Report  # Merged over the batch's fragments.
    lesson: Lesson
    sample_seconds: float
    learn_seconds: float


def training_step(
    learner: Learner[Any],
    source: Source,
    *,
    min_steps: int,
    steps_so_far: int,
    while_collecting: AbstractContextManager[object],
) -> StepResult:
    """Collect at least `min_steps` steps from `source`, and have `learner` learn from them.

    `steps_so_far` is where the learner's schedules stand. The context `while_collecting` surrounds
    the half that runs the user's environment, and is left before the learner changes.
    """
    began = time.perf_counter()
    weights = learner.weights()
    actor_tasks = learner.actor_tasks if isinstance(learner, HasActorTasks) else None
    with _learning_ahead(learner), while_collecting:
        fragments = source.collect(weights, min_steps, actor_tasks)
        sampled = time.perf_counter()
    report = Report()
    for fragment in fragments:
        report.absorb(fragment.report)

    lesson = learner.learn([fragment.experience for fragment in fragments], steps_so_far)
    return StepResult(report, lesson, sampled - began, time.perf_counter() - sampled)


@contextlib.contextmanager
def _learning_ahead(learner: Learner[Any]) -> Iterator[None]:
    """If it can, have `learner` work on another core during the block, and wait for it after."""
    if not isinstance(learner, LearnsAhead) or cores() == 1:
        yield
        return
    with ThreadPoolExecutor(1, "randori-learner") as thread:
        work = thread.submit(learner.learn_ahead)
        yield
        work.result()
