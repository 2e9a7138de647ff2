"""Game records, as people keep them. In the first game X takes the top row."""

import gzip
import json
import shutil
from pathlib import Path

import fake_envs
import fake_games
import numpy as np
import pyspiel
import pytest
from fake_experts import FILE, assert_same_frames, extracted, frames_in, late_only, letters, written
from helpers import as_json, run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import randori
from randori import UsageError
from randori.datasets import record_reading

X_WINS, O_WINS, DRAWN = "0 3 1 4 2", "0 3 1 4 8 5", "0 1 2 4 3 5 7 6 8"
CLEAN = f"""moves,result,rating_0,rating_1,weight,split
{X_WINS},1-0,1200,1800.5,0.5,train
{O_WINS},0-1,,2000,1.25,train
{DRAWN},1/2-1/2,1500,1500,1,validation
4 0 8,0-1,1900,1000,2,train
"""
RATED = {"rating_weights": [[1000, 0.2], [2000, 1]]}


@pytest.fixture
def no_probe_for_chance(monkeypatch):
    """The probe plays 16 random games for each extraction, and has tests of its own."""
    monkeypatch.setattr(record_reading, "has_chance", lambda env: False)


def games(text, **settings):
    return extracted("tictactoe", written(text), **settings)


def test_each_seat_gets_its_own_observation_masks_and_reward():
    frames = games(f"moves\n{X_WINS}")
    assert frames["seat"].tolist() == [0, 0, 0, 1, 1]
    assert frames["action"].tolist() == [0, 1, 2, 3, 4]
    assert frames["step"].tolist() == [0, 2, 4, 1, 3]
    assert frames["reward"].tolist() == [0, 0, 1, 0, -1]
    assert frames["first"].tolist() == [1, 0, 0, 1, 0]
    assert frames["terminated"].tolist() == [0, 0, 1, 0, 1]
    own, other = frames["observation"][4].reshape(2, 9)
    assert (own.nonzero()[0].tolist(), other.nonzero()[0].tolist()) == ([3], [0, 1])
    assert frames["mask"][4].nonzero()[0].tolist() == [2, 4, 5, 6, 7, 8]


def test_weights_are_the_columns_times_the_ratings_with_a_default():
    frames = games(CLEAN, **RATED, default_rating=1250)
    expected = [0.5 * 0.36, 0.5 * 0.8404, 1.25 * 0.4, 1.25, 2 * 0.92, 2 * 0.2]
    assert frames["weight"][frames["first"]] == pytest.approx(expected)


def test_the_flag_decides_the_split_whatever_the_share():
    randori.extract("tictactoe", written(CLEAN), {"validation_share": 0.9}, out="f")
    sides = [set(frames_in("f", "tictactoe", s)["episode"]) for s in ("training", "validation")]
    assert sides == [{0, 1, 3}, {2}]
    for column, cells in (("Validation", ["", "x"]), ("is_train", ["TRUE", "FALSE"])):
        text = f"moves,{column}\n{X_WINS},{cells[0]}\n{O_WINS},{cells[1]}"
        assert set(games(text, validation_share=0.9)["episode"]) == {0}


@pytest.mark.slow
def test_without_a_flag_a_share_of_whole_games_is_held_out():
    randori.record("tictactoe", "random", episodes=2500, out="games.csv")
    randori.extract("tictactoe", "games.csv", {"validation_share": 0.2}, out="f")
    kept, held = (
        set(frames_in("f", "tictactoe", s)["episode"]) for s in ("training", "validation")
    )
    assert (kept | held, kept & held) == (set(range(2500)), set())
    assert len(held) == pytest.approx(500, abs=3)
    assert np.mean(np.array(list(held)) % 2) == pytest.approx(0.5, abs=0.02)


def test_the_winner_is_kept_and_a_resignation_counts():
    frames = games(CLEAN.replace("validation", "train"), keep_seats="winner")
    assert frames[["episode", "seat"]][frames["first"]].tolist() == [(0, 0), (1, 1), (3, 1)]
    resigned = games("moves,winner\n4 0 8,1")
    assert resigned[["reward", "terminated"]].tolist() == [(0, False), (-1, True), (1, True)]
    assert not games("moves\n4 0 8")["terminated"].any()


@pytest.mark.parametrize(("other", "reward"), [("-1", 0), ("0.5", -1), ('"0,5"', -1)])
def test_the_whole_file_says_whether_a_result_of_zero_is_a_draw(other, reward):
    text = "moves,result\n4 0,0\n" + ",\n" * 10 + f"4 0,{other}"
    assert games(text)["reward"][0] == reward


@pytest.mark.parametrize("others", [["1"], ["-1", "0.5"], ["0.5", "-1"]])
def test_a_result_of_zero_that_nothing_settles_needs_the_setting(others):
    text = "moves,result\n4 0,0\n" + "".join(f"4 0,{each}\n" for each in others)
    with pytest.raises(UsageError, match=r"row 2: .*'draw': 0.5"):
        games(text)
    assert [games(text, draw=draw)["reward"][0] for draw in (0, 0.5)] == [0, -1]


def test_a_finished_game_settles_its_own_result_of_zero():
    assert set(games(f"moves,result\n{O_WINS},0\n{DRAWN},0", keep_seats="winner")["seat"]) == {1}


def kept_seats(text, **settings):
    frames = games(text, keep_seats="winner", max_bad_share=0, **settings)
    return frames[["episode", "seat"]][frames["first"]].tolist()


@pytest.mark.parametrize(
    "words", [("1", "-1", "0"), ("1", "2", "0"), ("1", "0", "0.5"), ("White", "black", "remis")]
)
def test_other_names_for_winners_are_refused_until_the_settings_give_them(words):
    text = "moves,winner\n" + "".join(f"4 0 8,{word}\n" for word in words)
    with pytest.raises(UsageError, match=r"config=.'winners'"):
        games(text, max_bad_share=0.5)
    assert kept_seats(text, winners=",".join(words[:2]), draw=words[2]) == [(0, 0), (1, 1)]


def test_results_may_have_colons_and_spaces():
    rows = "".join(f"4 0 8,{each}\n" for each in ("1:0", "0 : 1", "1 - 0", "½ - ½", "0-1"))
    assert kept_seats("moves,result\n" + rows) == [(0, 0), (1, 1), (2, 0), (4, 1)]


def test_a_winner_that_contradicts_the_result_is_a_bad_row():
    assert kept_seats("moves,winner,result\n4 0 8,1,0-1") == [(0, 1)]
    with pytest.raises(UsageError, match="contradicts its result"):
        games("moves,winner,result\n4 0 8,1,1-0")


@pytest.mark.slow
def test_results_ratings_weights_and_names_follow_who_moves_first(no_probe_for_chance):
    state = pyspiel.load_game("chess").new_initial_state()
    for name in ("e4", "e5", "Nf3"):
        state.apply_action(state.parse_move_to_action(name))
    moves = " ".join(map(str, state.history()))

    def chess(headings, cells, **settings):
        return extracted(
            "openspiel:chess", written(f"moves,{headings}\n{moves},{cells}"), **settings
        )

    white = [(0, 0, 1), (2, 1, 1)]
    for frames in (
        chess("result,rating_1,rating_2", "1-0,2000,1000", keep_seats="winner", **RATED),
        chess("winner,weight_0,weight_1", "white,1,0", winners="white,black"),
    ):
        assert frames[["step", "reward", "weight"]].tolist() == white
    with pytest.raises(UsageError, match=r"Seat 1 moves first.*config=.'winners'"):
        chess("winner", "0")


@pytest.mark.slow
def test_a_recording_counts_by_seats_whoever_moves_first(no_probe_for_chance):
    who = {"opponent": "random", "seats": [0], "max_steps": 4}
    randori.record("openspiel:chess", "random", episodes=1, out="games.csv", **who)
    assert extracted("openspiel:chess", "games.csv")[["seat", "step"]].tolist() == [(0, 1), (0, 3)]


@pytest.mark.parametrize(
    "text",
    [
        "result,moves,Unnamed: 2,Unnamed: 3\n1-0,4,0,8",
        "result,moves,,,,\n1-0,4,0,8,,",
        "result,moves\n1-0,4,0,8",
        "moves,,,,result\n4,0,8,,1-0",
    ],
)
def test_moves_may_have_a_cell_each(text):
    assert_same_frames(games(text), games("moves,result\n4 0 8,1-0"))


def test_all_of_a_files_columns_count_players_alike():
    frames = games("moves,rating_1,rating_2,weight_1\n4 0,2000,1000,3", **RATED)
    assert frames["weight"] == pytest.approx([3, 0.2])
    assert games("moves,w\n4 0,3", columns={"weight_1": "w"})["weight"].tolist() == [1, 3]


def test_a_column_of_small_numbers_is_read_as_moves_once_it_is_named():
    assert games("moves\n40", columns={"moves": "moves"})["action"].tolist() == [4, 0]


def test_skipped_and_dropped_frames_leave_their_rewards_to_those_before():
    frames = games(f"moves\n{O_WINS} ", frame_skip=2)
    assert frames[["step", "span", "reward"]].tolist() == [
        (0, 2, 0),
        (4, 1, -1),
        (1, 2, 0),
        (5, 1, 1),
    ]
    frames = games(f"moves\n{X_WINS}", frame_skip=2)[-1:]
    assert frames[["step", "reward", "terminated"]].tolist() == [(1, -1, True)]
    frames = games(f"moves\n{X_WINS}", transform=late_only)
    assert frames[["step", "first", "weight"]].tolist() == [
        (2, True, 2),
        (4, False, 2),
        (3, True, 2),
    ]


def test_each_version_has_its_converter():
    text = f"moves,game version\nadbec,1.0\n{X_WINS},2\nzz,1"
    frames = games(text, converters={"1": f"{FILE}:letters"}, max_bad_share=0.5)
    assert frames["action"].tolist() == [0, 1, 2, 3, 4] * 2
    assert len(games("moves\nadbec", converters={"*": letters}, moves_from=1)) == 5


def _german(text):
    return text.replace(",", ";").replace(".", ",")


VARIANTS = {
    "semicolons and decimal commas": _german,
    "tabs": lambda text: text.replace(",", "\t"),
    "a mark": lambda text: "\N{ZERO WIDTH NO-BREAK SPACE}" + text,
    "line ends": lambda text: text.replace("\n", "\r\n"),
    "old line ends": lambda text: text.replace("\n", "\r"),
    "header case": lambda text: text.upper().replace("RATING_", " Rating "),
    "seats from 1": lambda text: text.replace("_1", "2").replace("_0", "1"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,,,,\n\n"),
    "a title": lambda text: "sep=;\nClub games, moves and all;;;\n;;;\n" + _german(text),
    "a title that is a heading": lambda text: "Moves\n" + text,
    "quotes": lambda text: "\n".join(f'"{x}"'.replace(",", '","') for x in text.splitlines()),
    "spare columns": lambda text: text.replace("\n", ",,\n"),
    "notes": lambda text: text.replace("split", "split,notes").replace("train", 'train,"a\n""b"""'),
    "joined files": lambda text: text.replace("4 0 8", text.splitlines()[0] + "\n4 0 8"),
    "other moves": lambda text: text.replace(X_WINS, "03142").replace(O_WINS, '"[0,3,1,4,8,5]"'),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_spreadsheets_file_gives_the_same_frames(name):
    clean = games(CLEAN, **RATED)
    for encoding in ("utf-8", "utf-16")[: 1 + (name != "a mark")]:
        file = written(VARIANTS[name](CLEAN), "saved.txt", encoding)
        assert_same_frames(extracted("tictactoe", file, **RATED, max_bad_share=0), clean)


def test_json_lines_gzip_other_headings_and_moves_from_one_give_the_same_frames():
    clean = games(CLEAN, **RATED)
    rows = [
        {"Moves": [1, 4, 2, 5, 3], "result": 1, "ratings": [1200, 1800.5], "weight": 0.5},
        {"moves": "1 4 2 5 9 6", "winner": 1, "ratings": [None, 2000], "weight": 1.25},
        {"moves": 123546879, "result": "draw", "validation": True},
        {"moves": [5, 1.0, 9], "result": -1, "ratings": "1900/1000", "weight": 2},
    ]
    Path("a.jsonl.gz").write_bytes(gzip.compress("\n\n".join(map(json.dumps, rows)).encode()))
    assert_same_frames(extracted("tictactoe", "a.jsonl.gz", **RATED, moves_from=1), clean)
    columns = {"moves": "Züge", "rating_0": "Weiß"}
    own = CLEAN.replace("moves", "ZÜGE").replace("rating_0", "Weiß")
    assert_same_frames(games(own, **RATED, columns=columns), clean)
    columns = {"moves": "Züge", "rating_1": "Weiß", "rating_2": "Schwarz"}
    assert_same_frames(games(own.replace("rating_1", "Schwarz"), **RATED, columns=columns), clean)


def test_in_json_lines_a_key_that_is_left_out_is_a_blank():
    rows = [{"rating_1": 2000}, {"rating_2": 2000}, {"validation": True}]
    file = written("\n".join(json.dumps(row | {"moves": [0, 1]}) for row in rows), "a.jsonl")
    frames = extracted("tictactoe", file, **RATED, validation_share=0.99)
    assert frames["weight"] == pytest.approx([1, 0.6, 0.6, 1])


def test_what_may_be_a_misreading_is_pointed_out(caplog):
    games("moves,white_elo\n" + "1234,1500\n" * 60, **RATED, converters={})
    assert "begins with 0" in caplog.text
    assert "has a rating" in caplog.text
    with pytest.raises(UsageError, match="as UTF-8"):
        extracted("tictactoe", written("moves,result\n1 2,½-½", encoding="cp1252"))


def test_extracted_frames_cannot_take_other_settings(trainer):
    randori.extract("tictactoe", written(CLEAN), {"keep_seats": "winner"}, out="f")
    assert trainer("tictactoe", algorithm="bc", data="f").train()["steps"] == 7
    with pytest.raises(UsageError, match="extracted with another `keep_seats`"):
        trainer("tictactoe", {"keep_seats": "all"}, "bc", data="f")


def test_a_resignation_pays_and_keeps_the_winners_whole_team(trainer):
    config = {"teams": [[0, 2], [1, 3]], "keep_seats": "winner", "eval_opponent": None}
    data, arguments = written("moves,result\n0 0 0 0,0-1"), {"seats": 4}
    made = trainer(fake_games.Tug, config, "bc", data=data, env_args=arguments)
    frames = frames_in(made.run / "frames", fake_games.Tug, **arguments)
    assert frames[["seat", "reward"]].tolist() == [(1, 1), (3, 1)]


def test_a_folder_is_read_in_order():
    Path("all/more").mkdir(parents=True)
    for name, moves in (("a.csv", "1"), ("more/b.TSV", "2"), ("z.csv", "3"), ("~$a.csv", "4")):
        written(f"moves\n[{moves}]", f"all/{name}")
    assert extracted("tictactoe", "all")[["episode", "action"]].tolist() == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ("0 3 3 4,,", r"move 3 is 3, which is illegal. The legal ones are \[1, 2, 4,"),
        ("0 9,,", "move 2 is 9, which is illegal"),
        ("0 -1,,", "move 2 is -1, which is illegal"),
        ("0 e4,,", "move 2 is 'e4'"),
        (f"0 {10**30},,", "move 2 is"),
        (f"{X_WINS} 8,,", "move 6 comes after the end"),
        (f"{X_WINS},0-1,", "claims a win for seat 1, but its moves give a win for seat 0"),
        (f"{DRAWN},1-0,", "its moves give a draw"),
        ("4.31E+16,,", "a spreadsheet has rounded"),
        ('"4,31E+16",,', "a spreadsheet has rounded"),
        ("4,Jan-00,", "dates"),
        ("4,,-1", "weight must be from 0"),
        ("4,,inf", "not a number"),
        (",1-0,", "no moves"),
        ("4,0,8,1-0,1", "more cells than the header"),
        ('"4 0,1-0,1', "quotation mark"),
    ],
)
def test_a_bad_row_is_named_skipped_and_counted_unless_strict(row, why, caplog):
    good = f'"{X_WINS}",1-0,1\n'
    file = written(f"moves,result,weight\n{good}\n{row}\n{good * 10}")
    done = randori.extract("tictactoe", file, out="f")
    assert (done.replays, done.skipped, done.training_frames + done.validation_frames) == (
        12,
        1,
        55,
    )
    assert "games.csv, row 4: " in caplog.text
    assert json.loads(Path("f/skipped.jsonl").read_text())["place"] == "row 4"
    with pytest.raises(UsageError, match=f"games.csv, row 4: .*{why}"):
        randori.extract("tictactoe", file, out="g", strict=True)
    assert sorted(path.name for path in Path().iterdir()) == ["f", "games.csv"]


def test_too_many_bad_rows_stop_a_run_and_leave_nothing_in_the_way():
    written("moves\n" + "1 7 2 7 3\n" * 3 + "1 2\n")
    line = "train bc connect4 --data games.csv --out r --iterations 1 --set hidden=4"
    done = run(line)
    assert done.exit_code == 2
    assert "3 of the 4 replays read are bad" in done.stderr
    assert "--set moves_from=1" in done.stderr
    assert run(f"{line} --set max_bad_share=0.8 --strict").exit_code == 2
    assert as_json(f"{line} --set max_bad_share=0.8")["skipped"] == 3


@pytest.mark.parametrize(
    ("text", "config", "message"),
    [
        ("", {}, "It is empty"),
        ("0 1 2\n", {}, "no column headed `moves`.*It begins '0 1 2'"),
        ("moves\n", {}, "no frame is left"),
        ("moves,Moves\n1,2", {}, "2 columns that could be `moves`"),
        ("PK\3\4\x14\0", {}, "Save a workbook as CSV"),
        ('[\n{"moves": [1]}]', {}, "one JSON list"),
        ('{"moves": ' + "[" * 5000, {}, "not a JSON object"),
        ("moves\n" + "1" * 100_001, {}, "over 100,000 characters"),
        ('moves,rating\n1 2,"1,850"', RATED, "could be read in two ways"),
        ('moves,rating\n1 2,"1840,1610"', RATED, "could be read in two ways"),
        ("moves,rating_1\n1,1500", {}, "from 0 or from 1.*columns.rating_0"),
        ("moves,rating_1,rating_2,weight_0\n1,1,1,1", {}, "from 0 or from 1"),
        ("moves,winner\n12,1\n7,0", {}, "may be their count.*columns.moves"),
        ("moves,winner\n12,1\nnot played - rain,\n7,0", {}, "may be their count"),
        ("moves,move 2,move 3\n4,0,8", {}, "or only the first"),
        ("moves\n1 2", {"winners": "x,o,z"}, "each of the 2 players"),
        ("moves\n1 2", {"winners": "x,o", "draw": "X"}, "a different word"),
        ("moves,winner\n1 2,1\n1 2,2", {}, "is not a player"),
        ("moves\n1 2", {"keep_seats": "winner"}, "some game has a winner"),
        ("moves,split\n1 2,1", {}, "Write train or validation"),
        ("moves\n" + "123456712345671000\n" * 3, {}, "a spreadsheet has rounded them"),
        ("moves\n1 2", {"transform": lambda f: setattr(f, "weight", 0) or f}, "no frame is left"),
        ("moves\n1 2", {"columns.weight": "w"}, "`columns` names 'w'"),
        ("moves\n1 2", {"columns.wieght": "w"}, "Did you mean 'weight'"),
        ("moves\n1 2", {"rating_weights": [[2, 1], [1, 1]]}, "must rise"),
        ("moves\n1 2", {"lr": 1}, "Unknown setting of extraction"),
        ("moves\n1 2", {"transform": lambda frame: None}, "returns its frame"),
        ("moves\n1 2", {"transform": lambda frame: 1}, "Return the frame"),
        ("moves\n1 2", {"transform": lambda f: setattr(f, "action", 9) or f}, "outside its space"),
        ("moves\n1 2", {"transform": lambda f: setattr(f, "mask", ~f.mask) or f}, "mask forbids"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(text, config, message):
    with pytest.raises(UsageError, match=message):
        games(text, **config)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('0123456789 ,;"-.[]\n\tEx\N{SUPERSCRIPT TWO}', max_size=12), max_size=6))
def test_whatever_the_rows_hold_it_gives_legal_frames_or_a_message(no_probe_for_chance, cells):
    shutil.rmtree("f", ignore_errors=True)
    file = written("moves,result,rating,weight,seed\n4 0\n" + ",".join(cells))
    randori.extract("tictactoe", file, RATED | {"max_bad_share": 1, "draw": 0}, out="f")
    frames = frames_in("f", "tictactoe")
    assert frames["mask"][range(len(frames)), frames["action"]].all()
    assert (frames["weight"] > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "suffix"),
    [
        ("connect4", "csv"),
        ("rps", "tsv"),
        ("cartpole", "jsonl"),
        ("FrozenLake-v1", "csv"),
        ("skirmish", "csv"),
        (fake_envs.Match, "csv"),
        ("openspiel:leduc_poker", "csv"),
        (fake_games.DicedNim, "jsonl"),
    ],
)
def test_replayed_moves_give_the_frames_that_were_seen_in_play(env, suffix):
    for out in ("seen", f"moves.{suffix}"):
        randori.record(env, "random", episodes=25, out=out, seed=3)
    replayed = extracted(env, f"moves.{suffix}", max_bad_share=0)
    assert_same_frames(replayed, extracted(env, "seen"), but=("episode", "step"))


def test_a_game_of_chance_is_not_replayed_with_other_luck():
    with pytest.raises(UsageError, match="is stochastic"):
        extracted(fake_games.DicedNim, written("moves\n0 0"))
    assert len(extracted(fake_games.Nim, "games.csv")) == 2


def test_a_recording_is_not_replayed_in_another_environment():
    randori.record("CartPole-v1", "random", episodes=3, out="a.csv", max_steps=4)
    with pytest.raises(UsageError, match="fails its `check`"):
        extracted("cartpole", "a.csv")


def test_an_opponents_moves_are_replayed_and_not_learned():
    randori.record("tictactoe", fake_games.lowest, opponent="random", episodes=20, out="games.csv")
    frames = extracted("tictactoe", "games.csv")
    assert (frames["action"] == frames["mask"].argmax(axis=1)).all()
    assert (frames["seat"] == frames["episode"] % 2).all()
