import subprocess
import sys

import pytest

HELPER_IS_TERMINATED = """
import ctypes, os, signal
from randori.base import watchdog

watchdog.STUCK_SECONDS, watchdog._PROBE_SECONDS = 0.1, 0.01
signal.signal(signal.SIGTERM, lambda *_: None)
with watchdog.watching():
    if os.fork() == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    os.wait()
    ctypes.CDLL(None).system(b"sleep 1")
"""


@pytest.mark.slow
def test_a_signal_to_a_forked_helper_does_not_end_a_slow_native_call():
    assert subprocess.run([sys.executable, "-c", HELPER_IS_TERMINATED], check=False).returncode == 0
