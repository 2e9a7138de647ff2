"""Rewrites the manual's tables of settings from the code. Run it as `make docs`."""

import re
from pathlib import Path

from randori.base.settings import Settings
from randori.cli import catalogue
from randori.league.settings import OWN, LeagueSettings
from randori.registry.algorithms import ALGORITHMS
from randori.toolkit import PolicySettings

PAGES = sorted(Path(__file__).parent.rglob("*.md"))
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The hyperparameters that people change first, which have a table of their own.
FIRST = (
    "lr gamma envs rollout minibatch epochs entropy_bonus hidden memory schedule_steps eval_steps"
)


def rows(kind, marked=None, mark="*"):
    """Each setting's line in a table, by its name."""
    return {
        name: f"| `{name}`{mark * (name in (marked or kind.fixed))} | {shown(default)} | "
        f"{kind.describe(name)} |"
        for name, default in kind.parse({}).plain().items()
    }


def shown(value):
    if isinstance(value, int) and value >= 10**12:
        return f"1e{len(str(value)) - 1}"
    return str(value).replace("'", "").lower().replace("*", "`*`")


def table(lines, heading="Setting"):
    return "\n".join([f"| {heading} | Default | Meaning |", "|---|---|---|", *lines, ""])


def of_algorithm(name):
    kind, policies = ALGORITHMS[name].settings, rows(PolicySettings)
    own = rows(kind)
    is_policy = "simulations" not in own
    shared = policies if is_policy else rows(Settings)
    link = "[shared settings](../settings.md)"
    link = link if is_policy else "[settings of every algorithm](../settings.md#of-every-algorithm)"
    lacking = ", ".join(f"`{each}`" for each in shared if each not in own)
    lines = [line for each, line in own.items() if shared.get(each) != line]
    text = f"`{name}` has the {link}" + f" but for {lacking}" * bool(lacking)
    text += ". It adds or changes these."
    text += " Those marked * cannot change on a resume." * any("`* |" in line for line in lines)
    text += f"\n\n{table(lines)}"
    return text


def block(name):
    if name in ALGORITHMS:
        return of_algorithm(name)
    first = FIRST.split()
    if name == "first":
        lines = rows(ALGORITHMS["ppo"].settings) | rows(PolicySettings)
        return table(lines[each] for each in first)
    if name == "every":
        return table(line for each, line in rows(Settings).items() if each not in first)
    if name == "policies":
        listed = {*first, *Settings.model_fields}
        return table(line for each, line in rows(PolicySettings).items() if each not in listed)
    if name == "league":
        return table(map(rows(LeagueSettings, LeagueSettings.by_lineage, "†").get, OWN))
    entries = catalogue.names()[f"{name} options"]
    lines = ("| `{}` | {} | {} |".format(*e["name"].split("="), e["description"]) for e in entries)
    return table(lines, "Option")


def renewed(text):
    return BLOCK.sub(lambda found: found[1] + block(found[2]) + found[3], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(renewed(page.read_text("utf-8")), "utf-8", newline="\n")
