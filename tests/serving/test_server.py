"""With real server processes."""

import ast
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import fake_user_code
import pytest
import simulator
from contract import served
from helpers import as_json, checkpoints, metric_lines, run, wait_for
from server_processes import serving

import randori
from randori import client as clients
from randori.client import Client, EpisodeLostError, ServerError
from randori.serving import app
from randori.serving.online_training import ServedTrainer
from randori.training.limits import Limits

ROOT, MIXED = Path(__file__).parents[2], f"{fake_user_code.FILE}:Mixed"
SEEN = {"left": [0.5], "right": [0.5], "more": [0, {"bits": [0, 1]}]}
LINE = 'observation = { type = "box", shape = [1] }\naction = { type = "discrete", n = 2 }'

shared = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    out = tmp_path_factory.mktemp("served") / "run"
    quick = "--set", "envs=1", "--set", "rollout=16", "--set", "memory=gru"
    with serving("--learn", "ppo", "--spaces", MIXED, "--out", out, *quick) as started:
        yield started
        assert started.stop() == 130


@pytest.mark.slow
@shared
@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b'{"observation": ', 400, "body"),
        (b"\xff\xfe{\x00}\x00", 400, "body"),
        (b'{"observation": "\\ud800"}', 400, "body"),
        (b'{"reward": 1' + b"0" * 9999 + b"}", 400, "body"),
        (b"[]", 422, "body"),
        (b"", 422, "observation"),
        (json.dumps({"observation": SEEN | {"left": [float("nan")]}}).encode(), 422, "observation"),
        (b'{"observation": ' + b"[" * 190 + b"]" * 190 + b"}", 422, "observation"),
        (b'{"observation": ' + b"[" * 210 + b"]" * 210 + b"}", 413, "body"),
        (b"[" * 10**6, 413, "body"),
        (b" " * (4 * 2**20 + 1), 413, "body"),
    ],
    ids=range(11),
)
def test_a_bad_body_gets_a_status_and_its_field(server, body, status, field):
    found, reply = server.send(f"{server.begin()}/act", body)
    assert (found, reply["field"]) == (status, field)
    assert len(reply["detail"]) < 200


@pytest.mark.slow
@shared
def test_a_body_in_chunks_is_cut_off_too_and_one_that_is_dropped_does_no_harm(server):
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/batch", iter([b" " * 2**20] * 5))
        assert connection.getresponse().status == 413
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b"POST /v1/batch HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
    with pytest.raises(ConnectionError):
        server.send("/v1/health", headers={"Long": "a" * 2**21})
    assert server.send("/v1/batch", {"calls": [{}] * 4097})[0] == 413
    assert server.send("/v1/episodes", b"\xef\xbb\xbf{}")[0] == 200


@pytest.mark.slow
@shared
def test_unknown_and_finished_episodes_are_told_apart(server):
    episode, body = server.begin(), {"observation": SEEN}
    assert server.send("/v1/episodes/none/act", body)[0] == 404
    assert server.send(f"{episode}/acts", body)[1]["field"] == "route"
    assert server.send(f"{episode}/end", body) == (200, {})
    status, reply = server.send(f"{episode}/act", body)
    assert (status, reply["field"]) == (409, "episode")


@pytest.mark.slow
@shared
def test_on_loopback_foreign_hosts_and_origins_are_refused(server):
    for name, value, status in [
        ("Host", f"localhost:{server.port}", 200),
        ("Host", "[::1]:9", 200),
        ("Host", "example.com", 403),
        ("Host", f"127.0.0.1.example.com:{server.port}", 403),
        ("Host", "localhost:1@example.com", 403),
        ("Origin", f"http://localhost:{server.port}", 200),
        ("Origin", f"http://example.com:{server.port}", 403),
        ("Origin", "http://localhost:1", 403),
        ("Origin", "null", 403),
    ]:
        assert server.send("/v1/episodes", {}, {name: value})[0] == status, value


@pytest.mark.slow
@shared
def test_requests_that_come_together_share_a_call_to_the_network(server):
    episodes, before = [server.begin() for _ in range(32)], server.health()
    connections = [server.connect() for _ in episodes]
    for _ in range(3):
        for connection, episode in zip(connections, episodes, strict=True):
            connection.request("POST", f"{episode}/act", json.dumps({"observation": SEEN}))
        for connection in connections:
            assert 300 <= json.load(connection.getresponse())["action"][0]["turn"][0] <= 500
    for connection in connections:
        connection.close()
    actions, batches = (server.health()[name] - before[name] for name in ("actions", "batches"))
    assert batches < actions == 96


@pytest.mark.slow
@shared
def test_the_page_needs_no_other_host_and_keeps_text_as_text(server):
    from randori.serving.openapi import docs_page

    assert "/v1/episodes/{episode}/log" in (text := server.send("/docs")[1])
    assert not re.search("<script|https?://", text)
    document = json.dumps(server.send("/openapi.json")[1]).replace("bits", "<b>bits")
    assert "<b>" not in docs_page(json.loads(document))


@pytest.mark.slow
@shared
def test_schemathesis_finds_nothing_that_the_spec_does_not_say(server):
    options = "--seed 0 --max-examples 6 --generation-database none --no-color"
    # The batch route answers a bad call within a 200. No schema can say that a step is too old,
    # or that a mask must leave something legal.
    Path("schemathesis.toml").write_text(
        "[checks.positive_data_acceptance]\nexpected-statuses = [200, 404, 409]\n"
        '[[operations]]\ninclude-operation-id = "batch"\n'
        "checks.negative_data_rejection.enabled = false\n"
        '[[operations]]\ninclude-operation-id-regex = "start|act|log"\n'
        "checks.positive_data_acceptance.expected-statuses = [200, 404, 409, 422]\n"
    )
    command = [Path(sys.executable).with_name("st"), "run", f"{server.url}/openapi.json"]
    done = subprocess.run([*command, *options.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert "Tested: 8" in done.stdout
    assert server.health()["learning"]


@pytest.mark.slow
@shared
def test_the_client_sends_again_what_got_no_reply_and_it_counts_once(server):
    client, losses = Client(server.url), [TimeoutError, None, ConnectionResetError, None]
    episode, receive = client.start(), client._connection.getresponse

    def lossy():
        response = receive()
        if losses and (loss := losses.pop(0)):
            raise loss
        return response

    client._connection.getresponse, before = lossy, server.health()["actions"]
    action = episode.act(fake_user_code.Mixed().reset(seed=0)[0])
    logged = {"observation": SEEN, "action": action}
    calls = [(episode, "log", logged), (episode, "act", {}), (None, "start", {"train": False})]
    nothing, refusal, other = client.batch(calls)
    assert (nothing, refusal.status, refusal.field, losses) == (None, 422, "observation", [])
    assert server.health()["actions"] == before + 2
    other.end(SEEN)
    with pytest.raises(ServerError, match="has ended"):
        other.reward(1)
    client.close()


@pytest.mark.slow
@shared
def test_the_client_is_one_file_that_needs_only_the_standard_library(server):
    tree = ast.walk(ast.parse(source := Path(clients.__file__).read_text(), feature_version=(3, 8)))
    assert not any(
        "randori" in ast.dump(n) for n in tree if isinstance(n, ast.Import | ast.ImportFrom)
    )
    Path("copied.py").write_text(f"{source}\nprint(Client({server.url!r}).health()['status'])")
    assert subprocess.check_output([sys.executable, "-IS", "copied.py"], text=True) == "ok\n"


def test_the_client_gives_up_on_a_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        client = Client(f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.05, patience=0.3)
        with pytest.raises(ServerError, match="No reply") as caught:
            client.start()
    assert caught.value.status is None


def test_a_token_is_compared_in_constant_time_and_lifts_the_rule_on_hosts(monkeypatch):
    compared = []
    monkeypatch.setattr(app.hmac, "compare_digest", lambda a, b: compared.append(a) or a == b)
    middleware, foreign = (
        app.AuthMiddleware(None, b"secret", local=False),
        {b"host": b"example.com"},
    )
    assert middleware._check(foreign | {b"authorization": b"bearer secret"}, "/v1/health") is None
    assert (
        middleware._check(foreign | {b"authorization": b"Basic secret"}, "/v1/health").status == 401
    )
    assert middleware._check(foreign, "/v1/health").status == 401
    assert compared == [b"secret", b"secret", b""]


@pytest.mark.slow
def test_a_run_is_followed_as_it_trains_behind_a_token_and_sigterm_finishes_a_request(trainer):
    training = trainer(config={"lr": 0.02}, out="a")
    training.fit(iterations=1)
    with serving("a", "--follow", "--greedy", token="s\u00e9same") as server:
        for path in "/v1/health", "/docs", "/openapi.json":
            assert server.send(path, headers={"Authorization": "Bearer s\u00e9"})[0] == 401
        client = Client(server.url, token="s\u00e9same")
        episode, seen = client.start(), [[0, 0, x / 100, x / 10] for x in range(-9, 10)]
        before = [episode.act(each) for each in seen]
        assert before == [training.agent.act(each, greedy=True)[0] for each in seen]
        for weights in training._loop.setup.learner.agent.network.policy.mlp.layers():
            weights[0].detach().neg_()
            break
        training.fit(iterations=2)
        wait_for(lambda: client.health()["iteration"] == 2, server.process)
        after = [episode.act(each) for each in seen]
        assert before != after == [training.agent.act(each, greedy=True)[0] for each in seen]
        client.close()

        with socket.create_connection(("127.0.0.1", server.port)) as raw:
            head = "POST /v1/episodes HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
            raw.sendall(
                f"{head}Authorization: Bearer s\u00e9same\r\nContent-Length: 2\r\n\r\n".encode()
            )
            assert b" 100 " in raw.recv(1000)
            server.process.terminate()
            time.sleep(0.5)
            raw.sendall(b"{}")
            assert b" 200 " in raw.recv(1000)
        assert server.process.wait(60) == 130


def one_steps(client, count):
    """Episodes that pay for the action 1. Returns their mean."""
    episodes = client.batch([(None, "start", {})] * count)
    actions = client.batch((each, "act", {"observation": [0]}) for each in episodes)
    pairs = zip(episodes, actions, strict=True)
    assert not any(client.batch((e, "end", {"observation": [0], "reward": a}) for e, a in pairs))
    return sum(actions) / count


@pytest.mark.slow
def test_a_learner_saves_at_sigterm_and_resumes_by_itself_even_after_kill_9(hang_ups):
    Path("line.toml").write_text(LINE)
    command = "--learn impala --spaces line.toml --out a --set envs=1 --set rollout=50"
    command += " --set checkpoint_seconds=2 --set lr=0.01 --limit queued_steps=50 --steps 2500"
    with serving(*command.split()) as server, Client(server.url) as client:
        one_steps(client, 50)
        wait_for(lambda: client.health()["iteration"] == 1, server.process)
        one_steps(client, 7)
        left = client.start()
        assert server.stop() == 130
        assert "Saved a: 57 steps" in server.log
    assert [(line["steps"], line["trained_steps"]) for line in metric_lines("a")] == [
        (50, 50),
        (57, 50),
    ]

    with serving(*command.split(), port=server.port) as server, client:
        with pytest.raises(EpisodeLostError):
            left.act([0])
        one_steps(client, 43)
        # No iteration follows to save this one, so the learner must do it while it waits.
        wait_for(Path("a/checkpoints/00000003").exists, server.process)
    assert metric_lines("a")[-1]["steps"] == metric_lines("a")[-1]["trained_steps"] == 100

    with serving(*command.split(), port=server.port) as server, client:
        assert "Resuming a from step 100" in server.log
        while client.health()["learning"]:
            one_steps(client, 50)
        assert one_steps(client, 100) > 0.9  # Past its limit, it is still served.
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(60) == 130
    assert randori.load("a").probabilities([0])[1] > 0.9
    assert "randori serve" in run("resume a").stderr


def test_a_served_run_keeps_its_defaults_and_its_own_settings_when_it_restarts():
    def opened(config):
        return ServedTrainer.opened("ppo", "CartPole-v1", Path("a"), config, {})

    with opened({"hidden": [32]}) as first:
        first.save()
    assert (first.config["gamma"], first.config["hidden"]) == (0.996, [32])
    for config in ({"hidden": [32]}, {}):
        with opened(config) as again:
            assert again.config == first.config
    opened({"gamma": 0.5}).close()
    with randori.Trainer.resume("a") as offline:
        assert offline.config == first.config | {"gamma": 0.5}


def test_the_same_command_goes_on_in_the_stage_that_was_reached():
    config = served.CONFIG | {"stages": [{"until_steps": 8}, {"lr": 0.5}]}
    with served.opened("a", config) as first:
        served.play(first, 8)
        first.train()
    with served.opened("a", config) as again:
        assert again.config["lr"] == 0.5
    with served.opened("a", config | {"lr": 0.25}) as changed:
        assert changed.config["lr"] == 0.25


@pytest.mark.parametrize(
    ("callback", "words"),
    [(lambda c: c.set(opening=2), "`opening` needs"), (lambda c: c.set_env(a=1), "simulator")],
)
def test_a_callback_cannot_change_what_a_server_does_not_step(callback, words):
    with ServedTrainer("ppo", "cartpole", served.CONFIG, callback=callback) as trainer:
        served.play(trainer, 8)
        with pytest.raises(randori.UsageError, match=words):
            trainer.train()


@pytest.mark.slow
def test_the_walk_through_and_the_example_simulator_work():
    docs_page = (ROOT / "docs/serving.md").read_text()
    (walk,) = (
        each for each in re.findall("```sh\n(.*?)```", docs_page, re.DOTALL) if "/episodes" in each
    )
    spaces = ROOT / "examples/lander.toml"
    assert spaces.read_text().partition("\n")[2] in docs_page
    with serving(
        "--learn", "ppo", "--spaces", spaces, "--out", "a", "--set", "rollout=8"
    ) as server:
        walk = walk.replace("8000", str(server.port)).replace("curl", "curl --noproxy '*' -f")
        lines = subprocess.check_output(["sh", "-ec", walk], text=True)
        assert '{"action":' in lines
        assert len(simulator.fly(server.url, episodes=10)) == 10
        wait_for(lambda: server.health()["iteration"], server.process)
        assert server.stop() == 130
    assert metric_lines("a")[-1]["iteration"] == checkpoints("a")[-1] > 0


def test_with_no_more_calls_a_learner_still_comes_to_its_time_limit_and_saves():
    policy_server = mock.Mock()
    with served.opened("a", served.CONFIG) as trainer:
        served.play(trainer, 8)
        trainer.train()
        trainer.learn_from(policy_server, Limits(seconds=0.2), print, threading.Event())
        assert policy_server.status["learning"] is False
        assert metric_lines("a")[-1]["iteration"] == checkpoints("a")[-1] > 0


@pytest.mark.slow
def test_a_served_run_is_an_ordinary_one_and_a_failure_to_learn_stops_the_server(trainer):
    Path("hooks.py").write_text("def fail(control): raise KeyError('from the callback')")
    with trainer(out="a") as training:
        training.fit(iterations=1)
    with serving(
        *["--learn", "ppo", "--spaces", "cartpole", "--out", "a", "--callback", "hooks.py:fail"]
    ) as server:
        with Client(server.url) as client:
            episode = client.start()
            client.batch([(episode, "act", {"observation": [0] * 4})] * 257)
        assert server.process.wait(60) == 1
        assert "from the callback" in server.log
        server._log.write_text("")
    assert as_json("resume a --iterations 3 --callback none")["steps"] == 256 + 257 + 256


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Give a PLAYER"),
        ("a --learn ppo", "use --init"),
        ("a --set lr=1", "--set is for --learn"),
        ("--learn ppo --follow", "--follow is not for --learn"),
        ("--learn ppo --out b", "needs --spaces"),
        ("--learn muzero --spaces cartpole --out b", "ppo or impala"),
        ("--learn ppo --spaces none.toml --out b", "none.toml"),
        ("--learn ppo --spaces cartpole --out b --set teacher=expert", "`teacher` needs"),
        ("--learn ppo --spaces cartpole --out b --limit queued_steps=1e9", "queued_steps"),
        ("--learn ppo --spaces cartpole --out b --set stages=[{},{}]", "never end"),
        ("--learn ppo --spaces pendulum --out a", "does not fit"),
        ("--learn impala --spaces cartpole --out a", "algorithm is ppo"),
        ("a --spaces pendulum", "does not fit"),
        ("a --host 0.0.0.0", "RANDORI_TOKEN"),
        ("a --host ''", "RANDORI_TOKEN"),
        ("a --limit episode=1", "Did you mean 'episodes'"),
        ("random", "Give --spaces"),
        ("mcts:10 --spaces tictactoe", "needs the live environment"),
        ("expert --spaces traffic", "needs the live environment"),
        ("a/checkpoints/00000000 --follow", "a run's folder"),
    ],
)
def test_a_mistake_in_the_command_is_refused_before_anything_is_served(line, words, trainer):
    with trainer(out="a") as training:
        training.save()
    record = Path("a/run.json").read_text()
    done = run(f"serve {line} --port 0")
    assert (done.exit_code, words in done.stderr) == (2, True), done.stderr
    assert (os.listdir(), Path("a/run.json").read_text()) == (["a"], record)  # noqa: PTH208


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(f"serve random --spaces cartpole --port {taken.getsockname()[1]}")
    assert (done.exit_code, "in use" in done.stderr) == (2, True)
