import json
import sys
from pathlib import Path

import fake_user_code
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import run

import randori
from randori.agents.multi_policy import MultiPolicyAgent
from randori.agents.policy_agent import PolicyAgent
from randori.agents.q_agent import QAgent
from randori.agents.search_agent import SearchAgent
from randori.envs import spaces
from randori.envs.env import SeatGroup
from randori.envs.space_spec import pick
from randori.toolkit import PolicySettings

FAR = Box(999, 1001, (3,))
NESTED = Dict(
    far=Box(1e6, 1e6 + 1, (2, 2), np.float64),
    more=Tuple([Discrete(3, start=-1), MultiBinary(2), MultiDiscrete([3, 2], start=[-1, 5])]),
    view=Box(0, 255, (9, 12), np.uint8),
)
PARTS = Tuple(
    [
        Dict(turn=Box(300, 500, (2,)), pick=MultiDiscrete([3, 2], start=[-1, 5])),
        MultiBinary(1),
        Box(-5, 5, (1,), np.int32),
    ]
)


def shaken(agent, holder):
    """With weights and statistics under which every input matters."""
    holder.network.initialise(np.random.default_rng(0))
    torch.manual_seed(0)
    with torch.no_grad():
        for weights in holder.network.parameters():
            weights += 0.3 * torch.randn_like(weights) * (weights == 0)
    form = agent.group.observations
    form.space.seed(0)
    seen = form.zeros(20)
    for row in range(20):
        form.write(seen[row, ...], form.space.sample())
    memory = np.zeros((20, holder.preprocessor.memory_size), np.float32)
    holder.observations.measure(holder.preprocessor.preprocess(seen, memory)[0])
    return agent


def policy(observations, actions, masked=False, seats=(0,), kind=PolicyAgent, **settings):
    design = PolicySettings.parse({"hidden": [8], "memory_size": 4} | settings).design()
    agent = kind(SeatGroup(seats, observations, actions, masked), design)
    agent.returns = agent.returns.merge(type(agent.returns).of(np.array([[3.0], [7.0]])))
    return shaken(agent, agent)


def flat(probs):
    if isinstance(probs, np.ndarray) or probs is None:
        return np.zeros(0) if probs is None else probs
    parts = [probs[key] for key in sorted(probs)] if isinstance(probs, dict) else probs
    return np.concatenate(list(map(flat, parts)))


def assert_same_play(agent, rows=5, steps=3):
    about = randori.export(agent, "agent.onnx")
    onnx.checker.check_model("agent.onnx", full_check=True)
    session = onnxruntime.InferenceSession("agent.onnx")
    names = [each["name"] for each in about["outputs"]]
    group, draw = agent.group, np.random.default_rng(0)
    own = agent.with_simulations(0) if isinstance(agent, SearchAgent) else agent
    seats = draw.choice(group.seats, rows)
    memories, feed = [None] * rows, {"memory": np.zeros((rows, agent.memory_size)), "seat": seats}
    for _ in range(steps):
        seen = [group.observation_space.sample() for _ in range(rows)]
        legal = draw.random((rows, sum(group.actions.choices))) < 0.5
        legal[:, group.actions.edges[1:] - 1] = True
        inside = isinstance(seen[0], dict) and "action_mask" in seen[0]
        for each, mask in zip(seen, legal, strict=True) if inside else ():
            each["action_mask"] = mask.astype(np.int8)
        feed["mask"] = legal
        for leaf, port in zip(group.observations.leaves, about["inputs"], strict=False):
            feed[port["name"]] = [pick(each, leaf, "") for each in seen]
        given = {p["name"]: np.array(feed[p["name"]], p["type"]) for p in about["inputs"]}
        found = dict(zip(names, session.run(names, given), strict=True))
        alone = session.run(names, {name: each[:1] for name, each in given.items()})
        assert alone[-1] == pytest.approx(found[names[-1]][:1], abs=1e-4)
        for port in about["outputs"]:
            output = found[port["name"]]
            assert (output.dtype, output.shape[1:]) == (port["type"], tuple(port["shape"][1:]))

        for row, (observation, seat) in enumerate(zip(seen, seats, strict=True)):
            asked = observation, memories[row], legal[row] if "mask" in given else None, seat
            if "probabilities" in found:
                probs = flat(own.probabilities(*asked))
                assert found["probabilities"][row] == pytest.approx(probs, abs=1e-4)
            if "value" in found:
                value = own.value(observation, memories[row], seat)
                assert found["value"][row] == pytest.approx(value, abs=1e-4)
            action, memories[row] = own.act(*asked, greedy=True)
            for leaf, name in zip(spaces.leaves(group.action_space), names, strict=False):
                assert found[name][row] == pytest.approx(pick(action, leaf, ""), abs=1e-4)
        if agent.memory_size:
            feed["memory"] = found["next_memory"]
            assert feed["memory"] == pytest.approx(np.array(memories), abs=1e-4, rel=1e-6)
    return about


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: policy(FAR, Discrete(4, start=-1), masked=True, seats=(0, 2), memory="lstm"),
        lambda: policy(NESTED, PARTS, memory="gru", frames=2, shared_network=True),
        lambda: policy(
            Box(0, 255, (30, 20, 3), np.uint8),
            Box(-2, 2, (2,)),
            **{"image_size": 10, "greyscale": True, "frames": 3, "activation": "gelu"},
        ),
        lambda: policy(
            Dict(observation=FAR, action_mask=MultiBinary(3)), Discrete(3), True, kind=QAgent
        ),
        lambda: policy(FAR, Discrete(2), network=f"{fake_user_code.FILE}:Remembering"),
    ],
    ids=["masks, seats, lstm", "nested, gru", "pixels, continuous", "action values", "own"],
)
def test_onnx_runtime_plays_as_the_agent_does(make):
    assert not assert_same_play(make())["bare_policy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "config"),
    [
        ("tictactoe", {"architecture": "resnet", "channels": 4, "blocks": 1, "frames": 2}),
        ("tictactoe", {"chance_codes": 4, "hidden": [8]}),
        (lambda: fake_user_code.Anything(FAR, MultiDiscrete([2, 3], start=[4, 0])), {"frames": 3}),
    ],
)
def test_an_agent_that_searches_gives_its_bare_policy_and_says_so(env, config, trainer):
    agent = trainer(env, config | {"envs": 1}, "muzero").agent
    about = assert_same_play(shaken(agent, agent.model))
    assert about["bare_policy"]
    assert "Without a search" in onnx.load("agent.onnx").doc_string


@pytest.mark.slow
def test_the_command_writes_one_file_that_describes_itself_and_names_no_path(trainer):
    trainer("tictactoe", {"policies": "separate"}, out="a").fit(iterations=1)
    assert "--seat from [0, 1]" in run("export a a.onnx").stderr
    done = run("export a a.onnx --seat 1 --json")
    about, model = json.loads(done.stdout), onnx.load("a.onnx")
    assert json.loads({p.key: p.value for p in model.metadata_props}["randori"]) == about
    assert [each.name for each in model.graph.input] == ["observation", "mask"]
    assert all(each.doc_string for each in [*model.graph.input, *model.graph.output])
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert b".py" not in Path("a.onnx").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["a", "a.onnx"]
    board, agent = np.zeros((1, *about["inputs"][0]["shape"][1:])), randori.load("a")
    feed = {"observation": board.astype(about["inputs"][0]["type"]), "mask": np.ones((1, 9), bool)}
    (probs,) = onnxruntime.InferenceSession("a.onnx").run(["probabilities"], feed)
    assert probs[0] == pytest.approx(agent.probabilities(board[0], None, [1] * 9, 1), abs=1e-6)


@pytest.mark.slow
def test_what_cannot_be_exported_is_refused_and_leaves_no_file(monkeypatch):
    Path("odd.py").write_text(
        "import torch\n"
        "class Odd(torch.nn.Module):\n"
        "    def forward(self, x): return x if x.sum() > 0 else -x\n"
    )
    plain, other = policy(FAR, Discrete(2)), policy(FAR, Discrete(2), seats=(1,))
    for player, file, options, words in [
        (plain, "a.pt", {}, "ends in .onnx"),
        (plain, "none/a.onnx", {}, "does not exist"),
        (MultiPolicyAgent([plain, other]), "a.onnx", {"seat": 2}, "not 2"),
        ("random", "a.onnx", {}, "script"),
        (policy(FAR, Discrete(2), encoder="odd.py:Odd"), "a.onnx", {}, "cannot be traced"),
    ]:
        with pytest.raises(randori.UsageError, match=words):
            randori.export(player, file, **options)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install "randori[onnx]"' in run("export a a.onnx").stderr
    assert not list(Path().glob("*.onnx*"))
