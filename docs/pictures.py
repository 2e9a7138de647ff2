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
    "trolley": DOCS / "walkthrough-environment.md",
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


@contextlib.contextmanager
def new_page(**options):
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    offline = [
        "--host-resolver-rules=MAP * ^NOTFOUND, EXCLUDE 127.0.0.1",
        "--disable-background-networking",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline).new_page(**options)


def screenshot(report: Path, caption: str, out: Path) -> None:
    """Saves the first of a report's charts that has this caption."""
    with new_page() as page:
        page.goto(report.resolve().as_uri())
        page.locator("figure.chart", has_text=caption).first.screenshot(path=out)


def battery() -> None:
    subprocess.run([sys.executable, DOCS.parent / "examples/battery.py"], check=True)
    with new_page(device_scale_factor=2) as page:
        page.goto(Path("runs/battery.html").resolve().as_uri())
        page.locator(".trace figure.chart", has_text="action").first.screenshot(
            path=DOCS / "battery.png"
        )


def play() -> None:
    command = [
        sys.executable,
        "-m",
        "randori",
        "play",
        "connect4",
        "mcts:2000",
        "--web",
        "--port",
        "0",
        "--seat",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://[\d.:]+", line)))
            with new_page(viewport={"width": 900, "height": 620}) as page:
                page.goto(url)
                for count, column in enumerate((3, 2, 4, 1), 1):
                    page.locator(f'#frame [data-cell="0,{column}"]').first.click()
                    page.locator("#moves li").nth(2 * count - 1).wait_for()
                page.click("#analysis")
                page.locator("#advice").wait_for()
                page.screenshot(path=DOCS / "play.png")
        finally:
            server.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, page in WALK_THROUGHS.items():
            follow(page, name)
            screenshot(Path(f"{name}.html"), CAPTIONS[name], DOCS / f"{name}.png")
        shutil.copy("trolley.gif", DOCS)
        battery()
        play()
