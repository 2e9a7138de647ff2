import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import randori
from randori.base.kernel_cache import is_yet_to_be_cached


@pytest.mark.slow
def test_the_cache_is_reused_until_a_callee_in_another_file_changes(tmp_path):
    package = tmp_path / "randori"
    shutil.copytree(Path(randori.__file__).parent / "base", package / "base")
    (package / "__init__.py").touch()
    header = "from randori.base.kernels import kernel\n"
    (package / "outer.py").write_text(
        f"{header}from randori.inner import inner\n@kernel\ndef outer(): return inner()\n"
    )

    def run(answer):
        (package / "inner.py").write_text(f"{header}@kernel\ndef inner(): return {answer}\n")
        done = subprocess.run(
            [sys.executable, "-B", "-c", "from randori.outer import outer; print(outer())"],
            env={**os.environ, "PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": "cache"},
            capture_output=True,
            text=True,
            check=True,
        )
        return int(done.stdout), done.stderr.count("Compiling")

    assert [run(1), run(1), run(2)] == [(1, 1), (1, 0), (2, 1)]
    for file in Path("cache").rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:20])
    assert [run(2), run(2)] == [(2, 1), (2, 0)]


@pytest.mark.slow
def test_a_cached_caller_finds_a_separate_kernel_whatever_became_of_its_file():
    Path("linked.py").write_text(
        "import numpy as np\n"
        "from randori.base.kernels import jitable, kernel, separate\n"
        "@separate\n@kernel\n"
        "def callee(count):\n"
        "    if count < 0: raise ValueError('negative')\n"
        "    return np.ones(count)\n"
        "@jitable\ndef between(count): return callee(count)\n"
        "@kernel\ndef middle(count): return between(count).sum()\n"
        "@kernel\ndef caller(count): return middle(count) + 1\n"
    )

    def run(*deleted):
        for name in deleted:
            next(Path("cache").rglob(f"{name}-*.nbc")).unlink()
        script = "from linked import caller; print(caller(2)); caller(-1)"
        env = os.environ | {"NUMBA_CACHE_DIR": "cache"}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True)
        assert done.stderr.endswith(b"ValueError: negative\n")
        return float(done.stdout), done.stderr.count(b"Compiling")

    assert [run(), run(), run("callee"), run()] == [(3, 1), (3, 0), (3, 1), (3, 0)]
    assert [run("caller"), run()] == [(3, 1), (3, 0)]  # Its callees come from the cache.


@pytest.mark.slow
def test_a_kernel_on_demand_is_compiled_when_first_reached_and_passes_on_its_errors():
    source = (
        "from randori.base.kernels import kernel, on_demand\n"
        "@on_demand\n@kernel\n"
        "def add(values, amount):\n"
        "    if amount < 0: raise ValueError('negative')\n"
        "    values[0] += {}\n"
        "@kernel\n"
        "def caller(values, amount):\n"
        "    for _ in range(2 if amount else 0): add(values, amount)\n"
        "    return values[0]\n"
    )

    def run(term, amount):
        Path("linked.py").write_text(source.format(term))
        script = f"import linked, numpy; print(linked.caller(numpy.zeros(1), {amount}))"
        env = os.environ | {"NUMBA_CACHE_DIR": "cache"}
        command = [sys.executable, "-B", "-c", script]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr

    assert run("amount", 0) == "0.0"
    assert not list(Path("cache").rglob("add-*.nbc"))
    assert run("amount", 3) == "6.0"
    assert run("amount * 10", 3) == "60.0"
    assert run("amount", -1).endswith("ValueError: negative\n")
    assert "TypingError" in run("unknown", 3)
    assert len(list(Path("cache").rglob("caller-*.nbc"))) == 1


@pytest.mark.slow
def test_processes_that_need_one_kernel_at_once_compile_it_once(tmp_path):
    script = tmp_path / "slow.py"
    script.write_text(
        "import time\n"
        "from randori.base.kernels import kernel\n"
        "@kernel\n"
        "def answer(): return 42\n"
        "compile = answer._compiler.compile\n"
        "answer._compiler.compile = lambda *a: print('compiled') or time.sleep(1) or compile(*a)\n"
        "print(answer())\n"
    )
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": "cache"}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, script], **options) for _ in range(2)]
    printed = [word for each in processes for word in each.communicate()[0].split()]
    assert sorted(printed) == [b"42", b"42", b"compiled"]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a user's modules, and imports `own` as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("own", "other"):
            sys.modules.pop(name, None)

    def load(**sources):
        for name, source in sources.items():
            path, text = tmp_path / f"{name}.py", f"from randori.toolkit import kernel\n{source}\n"
            if not path.exists() or path.read_text() != text:
                path.write_text(text)
        importlib.invalidate_caches()
        forget()
        return importlib.import_module("own")

    yield load
    forget()


def test_a_write_that_fails_after_an_edit_leaves_no_old_code_to_run(load, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    assert load(own="@kernel\ndef answer(): return 1").answer() == 1
    edited = "@kernel\ndef answer(): return 22"
    with monkeypatch.context() as failing:
        failing.setattr(Path, "write_bytes", full_disk)
        assert load(own=edited).answer() == 22
    assert load(own=edited).answer() == 22
    again = load(own=edited).answer
    assert (again(), again.stats.cache_hits.total()) == (22, 1)


@pytest.mark.parametrize(
    ("other", "header", "use"),
    [
        ("RATE = {}", "from other import RATE", "RATE"),
        ("import numpy\nRATES = numpy.array([{}])", "import other", "other.RATES[0]"),
        ("@kernel\ndef rate(): return {}", "from other import rate", "rate()"),
    ],
)
def test_a_users_kernel_follows_what_it_takes_from_another_file(load, other, header, use):
    own = f"{header}\n@kernel\ndef answer(): return {use}"
    assert [load(other=other.format(n), own=own).answer() for n in (1, 2)] == [1, 2]


def test_an_edit_elsewhere_in_the_file_compiles_nothing(load):
    own = "{}\n@kernel\ndef answer(): return 1"
    assert load(own=own.format("")).answer() == 1
    again = load(own=own.format("@kernel\ndef unrelated(): return 2")).answer
    assert (again(), again.stats.cache_hits.total()) == (1, 1)


def test_a_kernel_follows_the_order_of_a_named_tuples_fields(load):
    own = "import collections\nPair = collections.namedtuple('Pair', {!r})\n"
    own += "@kernel\ndef first(pair): return pair.a"
    modules = (load(own=own.format(fields)) for fields in ("a b", "b a"))
    assert [each.first(each.Pair(1, 2)) for each in modules] == [1, 2]


def test_a_kernel_is_yet_to_be_cached_only_where_it_is_absent_and_could_be_written(monkeypatch):
    source, cache = Path(__file__), Path("cache").resolve()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache))
    assert is_yet_to_be_cached(source, "answer")
    (cache / "answer-0.nbc").touch()
    assert not is_yet_to_be_cached(source, "answer")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache / "answer-0.nbc" / "below"))
    assert not is_yet_to_be_cached(source, "another")
