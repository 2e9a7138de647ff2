import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori.reporting import charts, videos
from randori.reporting.history import EVALUATION, PHASES, RETURN, Curve, read_history


def history(lines, tail=""):
    Path("m.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
    return read_history(Path("m.jsonl"))


def curve(steps, values):
    return Curve(np.array(steps, float), np.array(steps) / 10, np.array(values, float))


def test_time_is_split_by_phase_and_workers_environments_are_not_the_learners():
    times = {"sample_seconds": 5, "env_seconds": 2, "learn_seconds": 7, "save_seconds": 0.5}
    alone = {"steps": 1, "seconds": 1, "eval_seconds": 1} | times
    found = history([alone, alone | {"healthy_workers": 8, "env_seconds": 40}])
    assert dict(zip(PHASES, found.phases, strict=True)) == {
        "environment": 2,
        "acting": 3,
        "waiting for workers": 5,
        "learning": 14,
        "evaluating": 2,
        "saving": 1,
    }


def test_a_long_history_keeps_its_ends_its_means_and_every_rare_evaluation():
    def line(n):
        rare = {"return_mean": n, "return_ci95": [n - 1, n + 2]} if n % 7001 == 0 else None
        own = {RETURN: 2 * n + (-1) ** n * 1000, "info": {"x": {"mean": -n}}, "evaluation": rare}
        return {"steps": n, "seconds": n / 10, "learn_seconds": 0.1} | own

    found = history(map(line, range(1, 30_001)))
    returns, sampled, evaluated = (found.curves[n] for n in (RETURN, "info/x/mean", EVALUATION))
    assert 150 <= len(returns.steps) <= 302
    assert (returns.values[0], returns.values[-1]) == (-998, 61_000)
    assert returns.values[1:-1] == pytest.approx(2 * returns.steps[1:-1])  # The noise cancels.
    assert (sampled.steps[0], sampled.steps[-1], len(sampled.steps) <= 302) == (1, 30_000, True)
    assert sampled.values == pytest.approx(-sampled.steps)
    assert evaluated.values.tolist() == [7001, 14_002, 21_003, 28_004]
    assert (evaluated.interval[1] - evaluated.interval[0]).tolist() == [3] * 4
    assert found.phases.sum() == pytest.approx(3000)


def test_damaged_lines_are_counted_and_a_line_that_is_being_written_is_not():
    good = {"steps": 1, "seconds": 1, RETURN: 3}
    odd = good | {"steps": 2, RETURN: float("nan"), "big": 10**400, "evaluation": {RETURN: "x"}}
    found = history(
        [good, [], {"steps": "many"}, odd, good | {"seconds": -1}], '\n{"steps": 9, "se'
    )
    assert (found.damaged, found.last.steps, found.curves[RETURN].values.tolist()) == (3, 2, [3])
    assert not {"big", EVALUATION} & found.curves.keys()


def test_a_band_is_the_median_and_range_of_the_seeds_that_reach_each_point():
    seeds = [curve([0, 20], [0, 20]), curve([0, 10, 20, 30], [1, 5, 9, 7]), curve([10, 20], [0, 3])]
    found = charts.band(seeds, "steps", runs=3, points=50)
    assert found.x.tolist() == [0, 10, 20, 30]
    assert found.median.tolist() == [0.5, 5, 9, 7]
    assert (found.low.tolist(), found.high.tolist()) == ([0, 0, 3, 7], [1, 10, 20, 7])
    assert found.has_all_seeds.tolist() == [False, True, True, False]
    assert charts.band(seeds, "seconds", 3, 50).x.tolist() == [0, 1, 2, 3]


def test_a_point_is_drawn_where_the_axes_say():
    series = charts.Series("A", 0, [curve([0, 25_000, 100_000], [-50, 200, 75])], 1)
    found = charts.chart("", [series], "steps", 50)
    assert (dict(found.x_ticks)[200], found.x_ticks[-1]) == ("20k", (1000, "100k"))
    assert (found.y_ticks[0], found.y_ticks[-1]) == ((540, "-50"), (0, "200"))
    assert found.strokes[0].solid == "M0 540l250-540 750 270"
    assert charts.chart("", [series], "seconds", 50).x_title == "hours"


NUMBERS = st.floats(-1e36, 1e36) | st.floats(1, 1 + 1e-8) | st.floats(0, 1e-300)


@given(st.lists(st.lists(st.tuples(st.floats(0, 1e15), NUMBERS), min_size=1), min_size=1))
def test_any_curves_fit_their_chart(runs):
    curves = [curve(*zip(*sorted(each), strict=True)) for each in runs]
    found = charts.chart("", [charts.Series("A", 0, curves, len(runs))], "steps", 20, True)
    assert 2 <= len(found.y_ticks) <= 9
    assert all(0 <= y <= charts.HEIGHT for y, _ in found.y_ticks)
    assert all(0 <= x <= charts.WIDTH for x, _ in found.x_ticks)


def test_a_long_video_of_noise_is_cut_down_to_size():
    noise = np.random.default_rng(0)
    video = videos.image_video(
        range(600), lambda: noise.integers(0, 255, (64, 64, 3), np.uint8), 30
    )
    assert (video.steps, 50_000 < len(video.source) < 340_000) == (599, True)


def test_the_main_curves_are_kept_when_other_metrics_have_taken_every_place():
    first = {"steps": 1, "seconds": 1, "info": {str(n): n for n in range(300)}}
    second = {"steps": 2, "seconds": 2, "return_mean": 5, "evaluation": {"return_mean": 6}}
    Path("metrics.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    curves = read_history(Path("metrics.jsonl")).curves
    assert [curves[name].values[0] for name in ("return_mean", "evaluation/return_mean")] == [5, 6]
    assert len(curves) == 202
