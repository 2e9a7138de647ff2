import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys
from randori.base.allocator import keep_freed_memory
if sys.argv[1] == "keep":
    keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**23 for _ in range(8)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators are left alone.")
@pytest.mark.parametrize(
    ("variables", "is_kept"),
    [
        ({}, True),
        ({"MALLOC_TRIM_THRESHOLD_": str(2**28)}, True),
        ({"MALLOC_MMAP_THRESHOLD_": str(2**25)}, True),
        ({"MALLOC_TRIM_THRESHOLD_": "0"}, False),
    ],
)
def test_freed_memory_is_used_again_unless_the_user_says_otherwise(variables, is_kept):
    kept, plain = (
        int(subprocess.check_output([sys.executable, "-c", SCRIPT, mode], env=os.environ | given))
        for mode, given in (("keep", variables), ("plain", {}))
    )
    assert (10 * kept < plain) == is_kept
