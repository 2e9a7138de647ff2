import os
import runpy
import threading
from pathlib import Path

import pytest
import torch

import randori.base
import randori.nets.network
from randori.base import cgroups, threads


@pytest.fixture
def host(monkeypatch):
    """A machine of 64 cores, with no quota."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroups, "cpu_quotas", lambda root: [])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads.cpu_quota.cache_clear()
    yield monkeypatch
    threads.cpu_quota.cache_clear()


@pytest.mark.parametrize(
    ("listing", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, [2.5]),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000\n", "pod/cpu.max": "500 1000\n"}, [0.5]),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, [3]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("3:cpuset:/", {"cpu.max": "100 100"}, []),
    ],
)
def test_a_containers_quota_is_found(listing, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert cgroups.cpu_quotas(Path()) == quotas


@pytest.mark.parametrize(
    ("quotas", "variable", "cores"),
    [
        ([], "", 64),
        ([8, 2.5], "", 2),
        ([0.5], "", 1),
        ([100], "0", 64),
        ([8], "3,2", 3),
        ([2], "16", 2),
        ([], "many", 64),
    ],
)
def test_the_tightest_limit_gives_the_cores(host, quotas, variable, cores):
    host.setattr(cgroups, "cpu_quotas", lambda root: quotas)
    host.setenv("OMP_NUM_THREADS", variable)
    assert threads.cores() == cores


@pytest.mark.parametrize("cores", [1, 2])
def test_a_second_thread_needs_a_second_core(host, cores):
    host.setenv("OMP_NUM_THREADS", str(cores))
    done = threads.parallel_map(lambda part: (part, threading.get_ident()), range(5))
    parts, workers = zip(*done, strict=True)
    assert (parts, len(set(workers))) == ((0, 1, 2, 3, 4), cores)


def test_pytorch_keeps_to_the_quota(host):
    counts = [64]
    host.setattr(cgroups, "cpu_quotas", lambda root: [4.0])
    host.setattr(torch, "get_num_threads", lambda: counts[-1])
    host.setattr(torch, "set_num_threads", counts.append)
    runpy.run_path(randori.nets.network.__file__)
    assert counts == [64, 4]


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "2000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_openmp_spins_briefly_unless_the_user_has_chosen(monkeypatch, given, spins):
    monkeypatch.setattr(os, "environ", dict(given))
    runpy.run_path(randori.base.__file__)
    assert os.environ.get("GOMP_SPINCOUNT") == spins
