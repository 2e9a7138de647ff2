import os
import shutil
import subprocess
import sys
from pathlib import Path

import randori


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
