"""Under `uv run` and `ray job submit`. Ray's `init` is a stand-in, so no Ray is started."""

import os
from types import SimpleNamespace

import pytest
import ray
from ray._private import worker
from ray._private.runtime_env import uv_runtime_env_hook

from randori.distributed import cluster, local_ray
from randori.distributed.placement import Placement

JOB = {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}


@pytest.fixture
def joins(monkeypatch):
    """The address and the runtime environment of each `ray.init`, as if under `uv run`."""
    found = []

    def init(address, **_):
        found.append((address, worker._maybe_modify_runtime_env(None, False)))

    private = SimpleNamespace(token="token", address=lambda: "private", close=lambda: None)
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(cluster, "_connection", cluster._Connection())
    monkeypatch.setattr(cluster, "PrivateRay", lambda *_: private)
    monkeypatch.setattr(cluster, "_require_listener", lambda address: None)
    monkeypatch.setattr(cluster, "_require_answer", lambda address: None)
    monkeypatch.setattr("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: "uv")
    return found


@pytest.mark.parametrize(
    ("variables", "address", "expected"),
    [
        ({}, None, ("private", None)),
        ({}, "auto", ("auto", None)),
        ({local_ray.UV_HOOK: "1"}, "auto", ("auto", "uv")),
        (JOB, None, (JOB["RAY_ADDRESS"], None)),
        (JOB, "127.0.0.1:1", ("127.0.0.1:1", None)),
        ({"RAY_ADDRESS": "http://127.0.0.1:8265"}, None, ("private", None)),
    ],
)
def test_a_job_joins_its_cluster_and_uv_starts_no_worker(
    joins, monkeypatch, variables, address, expected
):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    with cluster.connected(Placement(1, address)):
        assert (joins, cluster.is_private()) == ([expected], expected[0] == "private")
