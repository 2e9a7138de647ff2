"""Remakes the walk-throughs' pictures from their own code. Run it as `python docs/pictures.py`."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

DOCS = Path(__file__).resolve().parent
WALK_THROUGHS = {
    "trolley": DOCS / "walkthrough-simulator.md",
    "chomp": DOCS / "walkthrough-game.md",
}
CAPTIONS = {"trolley": "Return in training", "chomp": "Return in evaluation"}


def python_blocks(page: Path) -> list[str]:
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def follow(page: Path, name: str) -> None:
    """Writes a page's first file and runs its commands, except those that wait for input."""
    Path(f"{name}.py").write_text(python_blocks(page)[0])
    for line in re.findall(r"^randori (?!serve|play).*", page.read_text("utf-8"), re.MULTILINE):
        print(f"$ {line}", flush=True)
        subprocess.run([sys.executable, "-m", *shlex.split(line, comments=True)], check=True)


def screenshot(report: Path, caption: str, out: Path) -> None:
    """Saves the first of a report's charts that has this caption."""
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    offline = ["--host-resolver-rules=MAP * ^NOTFOUND", "--disable-background-networking"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
        page.goto(report.resolve().as_uri())
        page.locator("figure.chart", has_text=caption).first.screenshot(path=out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, page in WALK_THROUGHS.items():
            follow(page, name)
            screenshot(Path(f"{name}.html"), CAPTIONS[name], DOCS / f"{name}.png")
        shutil.copy("trolley.gif", DOCS)
