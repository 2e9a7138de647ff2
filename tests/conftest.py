import contextlib
import functools
import gc
import itertools
import os
import random
import shutil
import signal
import sys
import zlib

import numpy as np
import pytest
from hypothesis import settings

import randori
from randori.distributed import local_ray, worker_scripts

# Tests run side by side, where PyTorch's threads would only fight for the cores.
# OMP_NUM_THREADS would also turn off Randori's own second thread, which the tests should use.
os.environ |= {"MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# A stray call must never start a Ray with its defaults, and other tests must not starve workers.
os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_worker_niceness": "0"}
# These would otherwise report to their makers, or log to the developer's own account.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # As the command does. Searching PyTorch for cycles is slow.
_ray, _clusters = contextlib.ExitStack(), []

# Processes that need a kernel at the same moment each compile it. So one begins with the contract,
# which compiles most, and the other with what needs few. Ray's workers then find them all cached.
_FIRST_GROUPS = ["contract", "packaging", "private", "mlflow", "server", "browser", "wandb", "ray"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share their imports and kernels, so by default one process runs them all."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))

    def turn(item):
        (group,) = item.get_closest_marker("xdist_group").args
        return [*_FIRST_GROUPS, group].index(group)

    items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Ray takes seconds to start, so it lasts until a file comes that does not begin with it."""
    try:
        return (yield)
    finally:
        if not nextitem or (nextitem.path != item.path and "nodes" not in nextitem.fixturenames):
            _clusters.clear()
            _ray.close()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path.as_posix()}/mlflow.db")
    for name in ("RANDORI_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".private" / name))


@pytest.fixture(autouse=True)
def _seeded(request):
    """Libraries such as Tune draw from the global generators."""
    seed = zlib.crc32(request.node.name.encode())
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@pytest.fixture
def hang_ups():
    """Lets new processes get SIGHUP, even if the tests are under nohup."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


@pytest.fixture
def trainer():
    """Makes small trainers in the runs run-0, run-1 and so on, and closes them afterwards."""
    numbers, made = itertools.count(), []

    def make(env="cartpole", config=None, algorithm="ppo", **options):
        own = {"ppo": {"epochs": 2, "minibatch": 256}, "mbmpo": {"envs": 1}}.get(algorithm, {})
        small = {"rollout": 16, "hidden": [16]} | own
        if (config or {}).get("architecture") == "resnet" or "network" in (config or {}):
            del small["hidden"]
        options.setdefault("out", f"run-{next(numbers)}")
        made.append(randori.Trainer(algorithm, env, small | (config or {}), **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture(scope="module")
def nodes():
    """A real Ray on loopback, which this process is on. Only its second node has CPUs.

    The files of the xdist group "ray" share one, so leave it as you found it.
    """
    if not _clusters:
        _clusters.append(_ray.enter_context(_cluster()))
    return _clusters[0]


@contextlib.contextmanager
def _cluster():
    folder = local_ray.short_folder()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in local_ray.loopback_env_vars(folder).items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        worker_scripts.write(folder)
        with worker_scripts.forking(folder):
            script = str(folder / worker_scripts.WORKER_FILE)
            cluster = Cluster()
            cluster.add_node = functools.partial(cluster.add_node, worker_path=script)
            try:
                quick = {"health_check_period_ms": 500}  # To notice a removed node sooner.
                cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=quick)
                cluster.add_node(num_cpus=4, num_gpus=1)
                ray.init(address=cluster.address, log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
                shutil.rmtree(folder, ignore_errors=True)
