"""Headless Chromium, which can reach loopback and nothing else."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def chromium():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium, or give its path in the variable CHROMIUM."
    with sync_playwright() as playwright:
        # With the usual ~NOTFOUND, it still looks for a route to a public IPv6 address.
        rules = "--host-resolver-rules=MAP * ^NOTFOUND, EXCLUDE 127.0.0.1"
        offline = [rules, "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=path, args=offline)
