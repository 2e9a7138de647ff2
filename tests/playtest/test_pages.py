"""The pages, played in a real browser."""

import contextlib
import json
import os
import re
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from browsers import chromium
from fake_board_games import MARKUP
from helpers import COMMAND, as_json, run, wait_for
from playwright.sync_api import expect

import randori

pytestmark = pytest.mark.slow
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def look(browser):
    """Opens a page at a phone's width. It must fit, run no one's markup and ask no other host."""
    pages, asked, errors = [], [], []

    def open_page(address):
        pages.append(page := browser.new_page(viewport=PHONE))
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.goto(address if "://" in address else Path(address).resolve().as_uri())
        return page

    yield open_page
    for page in pages:
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert page.locator("img[src=x]").count() == 0
        page.close()
    assert [
        url for url in asked if not url.startswith(("http://127.0.0.1", "file:", "data:"))
    ] == []
    assert errors == []


@contextlib.contextmanager
def playing(*arguments, token=""):
    variables = os.environ | {"RANDORI_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[1])}
    variables["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    with Path("log").open("w") as log:
        line = [*COMMAND, "play", *arguments, "--web", "--port", "0", "--out", "games.jsonl"]
        process = subprocess.Popen(line, stderr=log, env=variables)
        try:
            wait_for(lambda: "Play at" in Path("log").read_text(), process)
            yield re.search(r"Play at (\S+)", Path("log").read_text())[1]
        finally:
            process.kill()
            process.wait()


def status(page, wanted):
    expect(page.locator("#status")).to_have_attribute("data-status", re.compile(wanted))
    return page.locator("#status").get_attribute("data-status")


def click_and_wait(page, selector):
    count = page.locator("#moves li").count()
    page.locator(selector).first.click()
    expect(page.locator("#moves li")).not_to_have_count(count)
    return status(page, "yours|over")


def test_a_whole_game_is_played_by_hints_and_is_saved(look):
    with playing("tictactoe", "expert") as url:
        page = look(url)
        status(page, "yours")
        page.select_option("#side", "1")
        expect(page.locator("#moves li")).to_have_count(1)
        status(page, "yours")
        click_and_wait(page, ".cell.open")
        page.click("#undo")
        expect(page.locator(".piece")).to_have_count(1)
        page.click("#analysis")
        expect(page.locator("#advice")).to_contain_text("the agent prefers")
        page.reload()  # The server has the game.
        while status(page, "yours|over") == "yours":
            page.click("#hint")
            click_and_wait(page, ".cell.hinted")
        expect(page.locator("#status")).to_have_text("A draw.")

        foreign = urllib.request.Request(f"{url}/game/view", b"{}", {"Origin": "http://a.test"})
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(foreign)
    (row,) = map(json.loads, Path("games.jsonl").read_text().splitlines())
    assert (len(row["moves"]), row["winner"], row["weight_1"]) == (9, "draw", 1)


def test_a_move_of_two_clicks_and_a_button_work_behind_a_token(look):
    with playing("fake_board_games:Pawns", "fake_board_games:lowest", token="sesame") as url:
        page = look(url)
        page.fill("#token", "sesame")
        page.press("#token", "Enter")
        status(page, "yours")
        expect(page.locator("#actions button")).to_have_text([MARKUP])
        click_and_wait(page, "#actions button")
        for column in 0, 2:
            page.click(f"[data-cell='0,{column}']")
            click_and_wait(page, f"[data-cell='0,{column + 2}']")
        expect(page.locator("#status")).to_have_text("You win!")
        expect(page.locator(".cell text").first).to_have_text("<b>")


def test_a_player_that_fails_is_asked_once_and_only_the_terminal_says_why(look):
    Path("wrong.py").write_text("def player():\n    return 99\n")
    with playing("tictactoe", "wrong.py:player", "--seat", "1") as url:
        page = look(url)
        expect(page.locator("#problem")).to_contain_text("See the terminal")
        page.wait_for_timeout(700)
        assert "99" not in page.inner_text("body")
    assert Path("log").read_text().count("failed") == 1


def test_a_view_tells_a_resignation_and_where_it_stopped_reading(caplog):
    Path("games.csv").write_text("moves,result\n4 0 8,1-0\n" + "4 4,\n" * 100 + "4 0,\n")
    assert randori.view("tictactoe", "games.csv", out="games.html").games == 1
    assert "Ended early, result 1-0" in Path("games.html").read_text()
    assert "only up to row 102" in caplog.text


def test_a_view_steps_through_a_game_with_its_dice_and_an_evaluation(look):
    env = "openspiel:pig(winscore=10)"
    randori.record(env, "random", episodes=3, out="games.csv")
    with Path("games.csv").open("a") as file:
        file.write("7 7,0,0x1,0x1\n")
    found = as_json(f"view '{env}' games.csv --out games.html --player mcts:10")
    assert (found["games"], "Row 5: move 1 is 7" in found["skipped"][0]) == (3, True)
    page = look("games.html")
    page.select_option("#game", "1")
    first = page.locator("#frame").inner_text()
    page.click("#last")
    expect(page.locator("#status")).to_contain_text("wins")
    expect(page.locator("#moves")).to_contain_text("Roll")
    expect(page.locator("#advice")).to_contain_text("mcts:10 on this move")
    assert page.locator("#frame").inner_text() != first
    page.click("#first")
    assert page.locator("#frame").inner_text() == first


def test_a_games_markup_stays_text_in_a_view_and_in_the_balance(look):
    randori.record("fake_board_games:Secrets", "random", episodes=1, out="games.jsonl")
    randori.view("fake_board_games:Secrets", "games.jsonl", out="games.html")
    expect(look("games.html").locator("#frame")).to_contain_text(MARKUP)
    randori.balance("fake_board_games:Pawns", "mcts:10", games=20, out="balance.html")
    expect(look("balance.html").locator("body")).to_contain_text(MARKUP)


def test_a_page_replaces_only_one_of_its_own_kind():
    randori.record("tictactoe", "random", episodes=1, out="games.csv")
    for _ in range(2):
        assert run("view tictactoe games.csv --out page.html").exit_code == 0
    assert "--overwrite" in run("balance tictactoe random --out page.html").stderr
