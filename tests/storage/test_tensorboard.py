import shutil

import pytest
from fake_envs import Counter
from helpers import metric_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from randori import Trainer


def read(run):
    return EventAccumulator(f"{run}/tensorboard", {"histograms": 0}).Reload()


def test_tensorboard_reads_the_scalars_histograms_settings_and_model(trainer):
    markup = "<b>x</b> | [y](z) *w*"
    trainer(lambda label: Counter(), env_args={"label": markup}).fit(iterations=2)
    board, lines = read("run-0"), metric_lines("run-0")
    for name in ("return_mean", "lr", "kl", "entropy", "learn_seconds", "trained_steps"):
        found = [(event.step, event.value) for event in board.Scalars(name)]
        assert found == [(line["steps"], pytest.approx(line[name])) for line in lines]
    assert board.Scalars("info/debt/min")[0].value == -3
    histogram = board.Histograms("info/debt/histogram")[0].histogram_value
    assert (histogram.min, histogram.max, sum(histogram.bucket)) == (-3, -1, 256)
    assert len(board.Histograms("return_histogram")) == 2

    def page(tag):
        return markdown_to_safe_html(board.Tensors(tag)[0].tensor_proto.string_val[0])

    assert "<td>clip</td>\n<td>0.2</td>" in page("settings")
    assert not any(tag in page("settings") for tag in ("<b>", "<a ", "<em>"))
    assert page("settings").count("<td>") == 2 * page("settings").count("<tr>") - 2
    assert "115 parameters" in page("model")


def test_the_installed_tensorboard_can_load_its_own_dashboards():
    from tensorboard import default

    assert "ScalarsPlugin" in str(default.get_plugins())


def test_steps_that_a_resume_repeats_are_shown_once(trainer):
    with trainer() as first:
        first.fit(iterations=2)
        lost = first.fit(iterations=5)["iteration"]
    shutil.rmtree(f"run-0/checkpoints/{lost:08d}")
    with Trainer.resume("run-0") as again:
        again.fit(iterations=4)
    assert [event.step for event in read("run-0").Scalars("kl")] == [256, 512, 768, 1024]
