import json
from pathlib import Path

import fake_user_code
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import randori
from randori.registry.space_files import describe, find_env_spec

TOML = """masked = true
[observation]
type = "Dict"
spaces.speed = { type = "box", low = [0, -inf], high = [1.5, inf] }
spaces.view = { type = "box", shape = [8, 8], dtype = "uint8" }
[action]
type = "MultiDiscrete"
n = [3, 2.0]
start = -1
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it_gives_its_spaces(encoding):
    Path("Spaces.TOML").write_text(TOML, encoding, newline="\r\n")
    (group,) = find_env_spec("Spaces.TOML", {}).groups
    speed = Box(np.float32([0, -np.inf]), np.float32([1.5, np.inf]))
    assert group.observation_space == Dict(speed=speed, view=Box(0, 255, (8, 8), np.uint8))
    assert (group.action_space, group.masked) == (MultiDiscrete([3, 2], start=[-1, -1]), True)


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "tictactoe", "skirmish", f"{fake_user_code.FILE}:Mixed"]
)
def test_what_a_server_says_of_its_spaces_reads_back(env):
    groups = find_env_spec(env, {}).groups
    Path("a.json").write_text(json.dumps(describe(groups), allow_nan=False))
    assert find_env_spec("a.json", {}).groups == groups


def test_groups_give_seats_their_own_spaces():
    two, three = ({"type": "discrete", "n": n} for n in (2, 3))
    groups = [
        {"observation": two, "action": a, "seats": s} for a, s in [(two, [1]), (three, [0, 2])]
    ]
    Path("a.json").write_text(json.dumps({"groups": groups}))
    assert find_env_spec("a.json", {}).group_of(2).action_space == Discrete(3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"action": 2}, "`action` must be a table with a `type`"),
        ({"action": {"type": "discret", "n": 2}}, "Did you mean 'discrete'"),
        ({"action": {"type": "discrete"}}, "`action`: The key `n` is missing"),
        ({"action": {"type": "discrete", "n": 0}}, "`n` cannot be 0"),
        ({"action": {"type": "multi-discrete", "n": [2, 0]}}, "do not agree"),
        ({"action": {"type": "multi-discrete", "n": [2, 2.5]}}, "cannot hold"),
        ({"action": {"type": "tuple", "spaces": {}}}, "a list for a tuple"),
        ({"action": {"type": "tuple", "spaces": []}}, "0 parts"),
        ({"action": {"type": "box"}}, "needs a `shape`"),
        ({"action": {"type": "box", "low": [0, 2], "high": 1}}, "do not agree"),
        ({"action": {"type": "box", "low": [0, 0], "shape": [3]}}, "do not agree"),
        ({"action": {"type": "box", "low": [[0], 0]}}, "must be a number"),
        ({"action": {"type": "box", "low": ["0"]}}, "must be a number"),
        ({"action": {"type": "box", "low": [float("nan")]}}, "must be a number"),
        ({"action": {"type": "box", "high": [300], "dtype": "uint8"}}, "cannot hold"),
        ({"action": {"type": "box", "shape": [10**6, 10**6]}}, "entries at most"),
        ({"action": {"type": "box", "shape": [1]}, "masked": True}, "Only discrete"),
        ({"actions": 1}, "Did you mean 'action'"),
        ({"seats": [1]}, "from 0"),
    ],
)
def test_a_mistake_is_named(change, words):
    good = {name: {"type": "discrete", "n": 2} for name in ("observation", "action")}
    Path("a.json").write_text(json.dumps(good | change))
    with pytest.raises(randori.UsageError, match=words):
        find_env_spec("a.json", {})


@pytest.mark.parametrize("text", ["", "[]", "{'a': 1}", "[" * 10**5, '{"groups": 1}', "1" * 5000])
def test_a_file_that_is_not_of_spaces_is_refused(text):
    Path("a.json").write_text(text)
    with pytest.raises(randori.UsageError, match=r"a\.json"):
        find_env_spec("a.json", {})
