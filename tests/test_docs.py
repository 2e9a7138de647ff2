import re
from pathlib import Path

import pytest

import randori
from randori.algorithms.ppo.settings import PPOSettings
from randori.api import catalogue

ROOT = Path(__file__).parents[1]


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_example_runs(page):
    names = {}
    exec(code(page), names)
    assert names["action"] in (0, 1)


def test_the_example_environment_and_metrics_function_work(trainer):
    Path("thermostat.py").write_text(code("docs/environments.md"))
    Path("pole.py").write_text(code("docs/metrics.md"))
    assert trainer("thermostat.py:Thermostat").train()["info"]["power"]["max"] == 3
    assert trainer(metrics="pole.py:pole").train()["custom"]["fell"]["mean"] == 1


def test_the_settings_table_is_current():
    page = (ROOT / "docs/ppo.md").read_text()
    for name, default, text in map(dict.values, catalogue.settings("ppo")["settings"]):
        mark = "*" if name in PPOSettings.fixed else ""
        shown = str(default).replace("'", "").lower()
        assert f"| `{name}`{mark} | {shown} | {text} |" in page


def test_every_key_of_a_result_and_every_public_name_is_described(trainer):
    page = (ROOT / "docs/metrics.md").read_text()
    keys = [key.replace("length_", "return_") for key in trainer().train()]
    assert [key for key in keys if f"`{key}`" not in page] == []
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = [getattr(randori, name).__name__ for name in randori.__all__ if name != "__version__"]
    assert [name for name in names if name not in pages] == []
