"""One episode's observations, actions, rewards and `info`, beside those of baselines."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from randori.base.types import Array
from randori.collect.runner import Decision, EnvRunner
from randori.envs.space_spec import SpaceSpec
from randori.evaluation.games import GameResults, StepObserver, play_games
from randori.reporting import charts
from randori.reporting.history import Curve

Trace: TypeAlias = dict[str, list[tuple[int, float]]]  # Each quantity's steps and values.

_MAX_STEPS = 5000
_MAX_ENTRIES = 12  # Of an observation, of an action and of `info`.


def trace_episode(runner: EnvRunner, seed: int, max_steps: int | None) -> Trace:
    """The first episode of an evaluation of one agent."""
    tracer = _Tracer()
    play_games(runner, range(1), seed, min(max_steps or _MAX_STEPS, _MAX_STEPS), [tracer])
    return tracer.trace


def trace_charts(traces: Mapping[str, Trace], points: int) -> list[charts.Chart]:
    """A chart for each quantity, with a line for each of the named `traces`."""
    found = []
    for title in dict.fromkeys(title for trace in traces.values() for title in trace):
        series = []
        for colour, (name, trace) in enumerate(traces.items()):
            if title in trace:
                steps, values = np.array(trace[title]).T
                series.append(charts.Series(name, colour, [Curve(steps, steps, values)], 1))
        found.append(charts.chart(title, series, "steps", points))
    return found


class _Tracer(StepObserver):
    def __init__(self) -> None:
        self.trace: Trace = {}
        self._steps = 0
        self._inputs: dict[str, float] = {}

    def before(self, runner: EnvRunner, decisions: list[Decision]) -> None:
        (group,) = runner.env.layout.groups
        self._inputs = _entries("action", group.actions, runner.actions[0][0])
        self._inputs |= _entries("observation", group.observations, runner.step.observations[0][0])

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        step = runner.step
        values = {
            "reward": step.rewards[0, 0],
            "return so far": so_far.returns[0, 0],
        } | self._inputs
        info = list(step.infos[0].items())[:_MAX_ENTRIES] if step.infos else []
        for title, value in (values | {f"info/{name}": each for name, each in info}).items():
            if math.isfinite(value) and (title in self.trace or len(self.trace) < 4 * _MAX_ENTRIES):
                self.trace.setdefault(title, []).append((self._steps, float(value)))
        self._steps += 1


def _entries(role: str, spec: SpaceSpec, values: Array) -> dict[str, float]:
    """The first few numbers of `values` [1, ...] by their places, with no images."""
    found: dict[str, float] = {}
    for leaf, part in zip(spec.leaves, spec.parts(values), strict=True):
        for index in range(0 if leaf.image else min(leaf.size, _MAX_ENTRIES - len(found))):
            entry = f"[{index}]" if leaf.size > 1 else ""
            found[f"{role}{leaf.place}{entry}"] = part.flat[index]
    return found
