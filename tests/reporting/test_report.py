"""The page, as headless Chromium shows it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from browsers import chromium
from helpers import as_json, metric_lines, run, start, wait_for

import randori
from randori.base.text import format_number
from randori.reporting import page as report_page

pytestmark = pytest.mark.xdist_group("browser")

MARKUP = "</title></style></svg><img src=x onerror=document.title=1>\"'&amp;{{7*7}}"
FOLDER = "a&lt;b 'c'" if os.name == "nt" else '<u onclick="x">&lt;'
WORDY = """
import pathlib, randori

pathlib.Path("ran").touch()

class Pile(randori.Game):
    actions = 2
    def __init__(self, sign="o"): self.sign = sign
    def reset(self): self.left, self.seat = 5, 0; return [self.left]
    def step(self, action):
        self.left, self.seat = self.left - action - 1, 1 - self.seat
        over = self.left <= 0
        return [self.left], [over * (2 * self.seat - 1), over * (1 - 2 * self.seat)], over
    def legal_actions(self): return [0, 1]
    def to_move(self): return self.seat
    def render(self): return f"\\x1b[31m{self.sign}\\x1b[0m\\n{self.left} left"
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def look(browser):
    """Writes a report and opens it. It must ask for nothing else, and fit the window."""
    pages = []

    def open_report(line, width=1200):
        written = as_json(f"report {line}")
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}))
        asked, complaints = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address := Path(written["path"]).resolve().as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert ([url for url in asked if not url.startswith("data:")], complaints) == (
            [address],
            [],
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert written["bytes"] < 5_000_000
        return page

    yield open_report
    for page in pages:
        page.close()


def rows(table):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return table.locator("tr").evaluate_all(cells)


def train(trainer, out, env="cartpole", iterations=3, **options):
    with trainer(env, out=out, **options) as training:
        training.fit(iterations=iterations)


@pytest.mark.slow
def test_seeds_are_banded_and_compared_with_what_differs(trainer, look):
    for lr, seed in ((0.01, 0), (0.01, 1), (0.01, 2), (0.001, 0)):
        config = {"lr": lr, "eval_steps": 256, "eval_episodes": 3, "keep_checkpoints": 2 + seed}
        train(trainer, f"runs/{lr}/{seed}", config=config, seed=seed)
    page = look("runs/0.01 runs/0.001 runs/0.01/1 --episodes 7")
    legend = [" ".join(text.split()) for text in page.locator("label").all_inner_texts()]
    assert legend == ["A ppo lr=0.01 3 seeds", f"B ppo lr=0.001 {Path('runs/0.001/0')}"]
    assert rows(page.locator(".differences")) == [["", "lr"], ["A", "0.01"], ["B", "0.001"]]
    titles = page.locator(".pair svg").evaluate_all("all => all.map(svg => svg.ariaLabel)")
    kinds = [(kind, axis) for kind in ("training", "evaluation") for axis in ("steps", "seconds")]
    assert titles == [f"Return in {kind} by {axis}" for kind, axis in kinds]

    first = page.locator(".pair svg").first
    assert [first.locator(f"[data-name={each}] .band").count() for each in "AB"] == [1, 0]
    assert first.locator("[data-name=A] .solid").bounding_box()["width"] > 200
    median = sorted(metric_lines(f"runs/0.01/{seed}")[-1]["return_mean"] for seed in range(3))[1]
    assert f"A: {format_number(median)}" in first.locator(".reading").last.text_content()
    page.locator("label input").first.uncheck()
    assert [first.locator(f"[data-name={each}]").is_visible() for each in "AB"] == [False, True]

    direct = as_json("eval cartpole runs/0.01 --episodes 7")
    expected = [(each["return_mean"], each["return_ci95"]) for each in direct["results"]]
    expected.append((direct["across_runs"]["iqm"], direct["across_runs"]["iqm_ci95"]))
    fresh, latest = map(rows, page.locator(".scores").all())
    assert [row[4:6] for row in fresh[1:5]] == [
        [format_number(mean), " to ".join(map(format_number, ends or ())) or "-"]
        for mean, ends in expected
    ]
    last = metric_lines("runs/0.001/0")[-1]["evaluation"]
    assert latest[-1][2:5] == ["768", "3", format_number(last["return_mean"])]

    widths = page.locator(".shares").first.evaluate(
        "bar => [...bar.children].reduce((sum, s) => sum + s.offsetWidth, 0) / bar.offsetWidth"
    )
    assert widths == pytest.approx(1, abs=0.02)
    video = page.locator(".video img")
    assert video.evaluate_all("all => all.map(image => image.naturalWidth > 100)") == [True, True]
    still = video.first.screenshot()
    assert any(video.first.screenshot() != still for _ in range(100))
    look("runs --episodes 1", width=380)


@pytest.mark.slow
def test_a_league_has_its_payoffs_ratings_and_lineages(trainer, look):
    config = {"freeze_steps": 500, "turn_steps": 256, "spare_share": 0.3, "envs": 16}
    config |= {"idle_share": 1, "lineages.main.share": 1}
    train(trainer, "league", "tictactoe", 45, config=config, league=True, opponent="minimax:6")
    page, standings = look("league --episodes 2"), as_json("standings league")
    header, *table = rows(page.locator(".payoffs"))
    assert header[1:] == [row[0] for row in table]
    cells = {(row[0], b): cell for row in table for b, cell in zip(header, row, strict=True)}
    rates = {row["player"]: row["main_win_rate"] for row in standings["standings"]}
    known = {name: rate for name, rate in rates.items() if rate is not None and name != "main"}
    assert len(known) > 2
    assert int(cells["main", "minimax_6"]) < 50
    for name, rate in known.items():
        assert int(cells["main", name]) == pytest.approx(100 * rate, abs=0.6)
        assert int(cells[name, "main"]) == pytest.approx(100 - 100 * rate, abs=0.6)
    lines = page.locator(".league .stroke").evaluate_all("all => all.map(g => g.dataset.name)")
    assert lines == ["main", "main_exploiter", "league_exploiter"]
    tips = page.locator(".family circle").all_text_contents()
    assert len(tips) == standings["members"] - 1  # The outsider has no lineage.
    assert any(tip.startswith("main_exploiter-1\nfrom main\n") for tip in tips)
    assert page.locator(".family .edge").count() == sum("fresh" not in tip for tip in tips)


@pytest.mark.slow
def test_markup_in_names_and_settings_stays_text(trainer, look):
    Path("wordy.py").write_text(WORDY)

    def callback(control):
        control.result[MARKUP] = control.result["iteration"]
        control.set_env(sign=MARKUP + "!")

    options = {"callback": callback, "evaluator": lambda agent, play: {MARKUP: play(episodes=2)}}
    train(
        trainer,
        f"runs/{FOLDER}",
        "wordy.py:Pile",
        env_args={"sign": MARKUP},
        config={"eval_steps": 1},
        **options,
    )
    train(trainer, "runs/plain", "wordy.py:Pile", env_args={"sign": "\u202e\udcff" + "w" * 9000})
    page = look("runs --trust-code --episodes 2")
    assert page.locator("script, u, [onerror], [onclick], img").count() == 0
    assert page.title() == "Randori report: 2 runs"
    for place, text in [
        (".runs", FOLDER),
        (".differences", MARKUP),
        (".differences", "\\u202e\\udcffwww"),
        (".changes", MARKUP + "!"),
        (".scores >> nth=1", MARKUP),
        (".others", MARKUP[:30]),
        (".texts >> nth=0", f"step 0\n{MARKUP}!\n5 left"),
    ]:
        assert text in page.locator(place).inner_text()


@pytest.mark.slow
def test_code_that_a_run_names_is_not_run_without_trust(trainer):
    Path("wordy.py").write_text(WORDY)
    train(trainer, "a", "wordy.py:Pile", config={"eval_opponent": None})
    record = json.loads(Path("a/run.json").read_text())
    Path("ran").unlink()
    for number, name in enumerate(("copy.py:Pile", "copy:Pile-v0", "pettingzoo:copy:pile-v0")):
        Path(f"copy{number}.py").write_text(WORDY)
        Path("a/run.json").write_text(
            json.dumps(record | {"env": name.replace("copy", f"copy{number}")})
        )
        done = run("report a")
        assert (done.exit_code, "Pass --trust-code" in done.stderr) == (0, True)
    Path("a/run.json").write_text(json.dumps(record | {"opponent": "copy0.py:Pile"}))
    assert "has not played" not in run("report a --env wordy.py:Pile").stderr
    assert "against random" in Path("report.html").read_text("utf-8")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_fresh_episodes_are_in_the_stage_that_the_run_has_reached(trainer, look):
    stages = [{"env_args": {"length": 2}, "until_steps": 1}, {"env_args": {"length": 3}}]
    train(trainer, "a", "corridor", config={"stages": stages})
    for flags, length in (("", 3), ("--env-arg length=4", 4)):
        played = as_json(f"eval corridor a --env-arg length={length} --episodes 20")["results"][0]
        row = rows(look(f"a {flags}").locator(".scores"))[1]
        assert row[2:6] == [f"length={length}", "768", "20", format_number(played["return_mean"])]


@pytest.mark.slow
def test_scores_say_where_they_were_made_and_unlike_runs_are_not_pooled(trainer, look):
    for name, seed, iterations in (("a", 0, 3), ("b", 1, 6), ("c", 0, 3)):
        train(trainer, name, seed=seed, iterations=iterations)
    page = look("a b --env CartPole-v1 --env-arg max_episode_steps=9 --episodes 2")
    task = "CartPole-v1, max_episode_steps=9"
    found = [row[1:4] for row in rows(page.locator(".scores"))[1:]]
    assert found == [["a", task, "768"], ["b", task, "1,536"]]
    page = look("a c --episodes 2")
    assert (page.locator(".summary").count(), "2 runs" in page.inner_text("label")) == (0, True)
    as_json("resume c --iterations 4 --set lr=0.5")
    assert rows(look("c --episodes 0").locator(".changes"))[1] == ["c", "768", "lr = 0.5"]


@pytest.mark.slow
def test_a_run_in_progress_is_reported_and_left_alone(trainer, look):
    flags = "--set", "checkpoint_seconds=0", "--set", "rollout=8", "--set", "keep_checkpoints=2"
    process = start("train", "ppo", "cartpole", "--out", "live", "--steps", "1e9", *flags)
    try:
        wait_for(lambda: any(Path("live/checkpoints").glob("*[1-9][0-9]")), process)
        trainer(out="new")  # It holds its lock, and has neither a metric nor a checkpoint.
        page = look("live new --episodes 2")
        assert process.poll() is None
    finally:
        process.terminate()
        process.communicate()
    assert process.returncode == 130
    assert page.locator(".notes li").all_inner_texts() == [
        "new has not played. It has no checkpoint yet."
    ]
    assert (page.locator(".pair .solid").count(), page.locator(".video img").count()) == (2, 1)
    assert rows(page.locator(".runs"))[2][4] == "no iteration yet"


@pytest.mark.slow
def test_a_broken_run_costs_only_its_own_part(trainer, look):
    for name in "abc":
        train(trainer, f"runs/{name}")
    Path("runs/a/run.json").write_text("{")
    next(Path("runs/b").rglob("agent.json")).write_text("{}")
    Path("runs/c/metrics.jsonl").write_text("?\n" + Path("runs/c/metrics.jsonl").read_text())
    page = look("runs --episodes 2")
    notes = page.locator(".notes li").all_inner_texts()
    for note, words in zip(notes, ("left out", "has not played", "damaged lines"), strict=True):
        assert words in note
    assert (len(rows(page.locator(".runs"))), len(rows(page.locator(".scores")))) == (3, 2)
    assert run("report runs/a --out never.html").exit_code == 2
    assert not list(Path().glob("never*"))


@pytest.mark.slow
def test_a_page_that_would_be_too_large_has_less_detail(trainer, look, monkeypatch):
    train(trainer, "one", iterations=20)
    record = json.loads(Path("one/run.json").read_text())
    for number in range(40):
        (copy := Path(f"runs/{number}")).mkdir(parents=True)
        shutil.copy("one/metrics.jsonl", copy)
        (copy / "run.json").write_text(json.dumps(record | {"env_args": {"n": number}}))
    whole = randori.report("runs", episodes=0).stat().st_size
    monkeypatch.setattr(report_page, "MAX_BYTES", whole // 2)
    page = look("runs --episodes 0")
    assert Path("report.html").stat().st_size <= whole // 2
    assert (page.locator("label").count(), len(rows(page.locator(".runs")))) == (12, 41)
    assert "Some detail is left out" in page.locator("header").inner_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b", "'b' is not a run"),
        ("a#best", "is not a run"),
        ("'x*'", "There is no run"),
        ("a --out a/run.json", "must be a file that ends in .html"),
        ("a --out a/run.json/x.html", "Cannot write"),
        ("a --episodes 1e9", "`episodes` must be"),
        ("a --env cartpol", "Did you mean 'cartpole'"),
        ("a --opponent nobody", "Unknown player"),
    ],
)
def test_a_mistake_is_refused_before_any_reading(line, message, trainer):
    trainer(out="a")
    done = run(f"report {line}")
    assert (done.exit_code, message in done.stderr, "Reading" in done.stderr) == (2, True, False)
