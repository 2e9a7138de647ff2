"""Cases, baselines, and `info` by episode."""

import csv
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from helpers import as_json, run

import randori
from randori.evaluation.cases import read_cases


class Delivery(gymnasium.Env):
    """Three steps, each of which pays the case's `size` and some luck, plus the action."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    reward_components = ("effort",)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.size, self.time = (options or {}).pop("size", 0), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == 3
        info = {"time": self.time, "is_success": over and self.size > 0 and action == 1}
        info["reward_components"] = {"effort": -action}
        reward = self.size + 100 * self.np_random.normal() + action * (1 + self.size % 2)
        return np.zeros(1, np.float32), reward, over, False, info


def idle(observation):
    return 0


def busy(observation):
    return 1


CASES = [{"size": size} for size in range(30)]


def test_differences_are_paired_so_the_luck_cancels():
    better, same = randori.evaluate(Delivery, [busy, idle], cases=CASES, baseline=idle)
    assert np.subtract(better.returns, same.returns) == pytest.approx([3, 6] * 15)
    assert (better.difference, same.difference) == pytest.approx((4.5, 0))
    assert 3.5 < better.difference_ci95[0] < 4.5 < better.difference_ci95[1] < 5.5
    assert same.difference_ci95 is None


def test_info_is_summarised_by_episode():
    found = randori.evaluate(Delivery, busy, cases=pd.DataFrame(CASES))
    assert found.info["time"] == {"last": 3, "sum": 6, "mean": 2}
    assert found.success_rate == pytest.approx(29 / 30)


def test_the_command_shows_and_writes_the_difference():
    Path("cases.csv").write_text("size\n" + "\n".join(map(str, range(30))))
    line = f"eval {__file__}:Delivery {__file__}:busy --cases cases.csv --baseline {__file__}:idle"
    assert as_json(f"{line} --out found.csv")["results"][0]["difference"] == pytest.approx(4.5)
    (row,) = csv.DictReader(Path("found.csv").read_text().splitlines())
    assert (float(row["difference"]), row["info/time/sum"]) == (pytest.approx(4.5), "6.0")
    assert "96.7%" in run(f"{line} --out found.csv").stdout


def test_training_is_evaluated_on_cases_and_reports_a_success_rate(trainer):
    pd.DataFrame(CASES).to_csv("cases.csv")
    config = {"eval_steps": 1, "eval_cases": "cases.csv", "eval_baseline": f"{__file__}:idle"}
    result = trainer(Delivery, config).train()
    assert result["evaluation"]["episodes"] == 30
    assert 1 < result["evaluation"]["difference"] < 4
    assert (result["success_rate"], result["final_info"]["time"]["mean"]) == (0, 3)


def test_a_single_agents_reward_components_can_be_weighted(trainer):
    training = trainer(Delivery, {"reward_weights": {"effort": 1}, "lr": 0.03})
    training.fit(5000)
    assert training.agent.probabilities([0])[0] > 0.8


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("Taxi-v4", {"cases": CASES[:2]}, "never looked"),
        (Delivery, {"cases": [{"Size": 1}]}, "never looked at .*Size"),
        ("cartpole", {"cases": CASES}, "single Gymnasium"),
        (Delivery, {"cases": CASES, "episodes": 5}, "one episode for each"),
        (Delivery, {"cases": []}, "1 to 100,000"),
    ],
)
def test_cases_that_would_not_be_played_are_refused(env, options, words):
    with pytest.raises(randori.UsageError, match=words):
        randori.evaluate(env, "random", **options)


@pytest.mark.parametrize(
    "content",
    [
        b"sun,code,wet,days\n0.5,007,true,2\n1,010,false,\n",
        "\ufeffMy cases\r\n\r\nsun;code;wet;days\r\n0,5;007;TRUE;2\r\n1;010;FALSE;\r\n;;;".encode(),
        "sun\tcode\twet\tdays\n0.5\t007\ttrue\t2\n1\t010\tfalse\n".encode("utf-16"),
    ],
)
def test_cases_are_typed_alike_however_they_were_saved(content):
    Path("cases.csv").write_bytes(content)
    first = {"sun": 0.5, "code": "007", "wet": True, "days": 2}
    assert read_cases("cases.csv") == [first, {"sun": 1.0, "code": "010", "wet": False}]


@pytest.mark.parametrize("text", ['a,b\n1,2\n3,4\n5,"1,500"', "a,b\n1,2\n3,4\n5,n/a"])
def test_a_doubtful_number_is_refused_by_row_and_column(text):
    Path("cases.csv").write_text(text)
    with pytest.raises(randori.UsageError, match="row 4, column 'b'"):
        read_cases("cases.csv")


def test_a_report_draws_the_agents_episode_beside_the_baselines(trainer):
    training = trainer(Delivery)
    training.fit(iterations=1)
    options = {"env": Delivery, "cases": CASES, "baseline": [idle, busy], "greedy": True}
    page = randori.report(training.run, **options).read_text("utf-8")
    for words in "On the baseline", "Step by step", "info/time", "return so far", "busy":
        assert words in page
    assert "Not shown" not in page


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"site,size\na,1\nb,2\nTotal,3\n", "row 4 is a row of totals"),
        ("site,size\nZürich,1\n".encode("cp1252"), "row 2 has text that is not UTF-8"),
        (b"site;size\na;950\nb;1.500\n", "row 3, column 'size': '1.500' is ambiguous"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(content, words):
    Path("cases.csv").write_bytes(content)
    with pytest.raises(randori.UsageError, match=words):
        read_cases("cases.csv")


@pytest.mark.parametrize(
    "text",
    [
        ",site,sky\nfirst,Oslo,wet\n",
        "site;sky\nOslo;wet\nRome;hot, dry, still\n",
        "```csv\nsite,sky\nOslo,wet\n```\n",
        "Sites, by sky\nsite;sky\nOslo;wet\n",
    ],
)
def test_the_header_is_found_among_rows_of_text(text):
    Path("cases.csv").write_text(text)
    cases = read_cases("cases.csv")
    assert cases[0] == {"site": "Oslo", "sky": "wet"}
    assert all(each.keys() == {"site", "sky"} for each in cases)


def test_a_dataframes_blank_is_left_out_as_a_files_is():
    cases = [{"size": 1.5, "sky": "wet"}, {"size": 2.5}, {"sky": "dry"}]
    assert read_cases(pd.DataFrame(cases)) == cases
