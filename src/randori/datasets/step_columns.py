"""The choice of which columns of a table of steps are the observation, the action and the rest."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from randori.base.errors import UsageError, brief, unknown
from randori.datasets.step_files import Data, plain_heading
from randori.envs.env import SeatGroup
from randori.envs.spaces import Leaf

_SYNONYMS = {
    "obs": "observation",
    "next_obs": "next_observation",
    "terminal": "terminated",
    "termination": "terminated",
    "timeout": "truncated",
    "truncation": "truncated",
    "episode_id": "episode",
}
_STEMS = "observation", "next_observation", "action", "reward", "episode", "mask"


class StepColumns(NamedTuple):
    """The headings that have each role, in order. Only the first two are never empty."""

    observation: list[str]
    action: list[str]
    next_observation: list[str]
    mask: list[str]
    reward: list[str]
    terminated: list[str]
    truncated: list[str]
    episode: list[str]


def find_columns(
    data: Data, headings: Sequence[str], named: Mapping[str, str | None], group: SeatGroup
) -> StepColumns:
    """The columns of a table with these `headings`. `named` is the setting `columns`."""
    finder = _Finder(data, headings, named)
    observation, action = group.observations.leaves, group.actions.leaves
    found = StepColumns(
        observation=finder.of_space("observation", observation),
        action=finder.of_space("action", action),
        next_observation=finder.of_space("next_observation", observation),
        mask=finder.numbered("mask") if group.masked else [],
        **{role: finder.given(role) or [] for role in StepColumns._fields[4:]},
    )
    for role in "observation", "action", "reward":
        is_waived = role == "reward" and role in named
        if not (getattr(found, role) or is_waived):
            or_none = ", or none to clone without it" if role == "reward" else ",HEADING and so on"
            raise UsageError(
                f"{data} has no column for the {role}, among {brief(list(headings))}. Name it with "
                f"--set columns.{role}=HEADING{or_none}."
            )
    # `done` may be ignored only where other columns say all that it does.
    are_endings_known = found.terminated and (found.truncated or found.episode)
    is_said = are_endings_known or named.keys() & {"terminated", "truncated"}
    if finder.given("done") and not is_said:
        raise UsageError(
            f"In {data}, `done` does not say whether an episode was over or only cut short. Give "
            "--set columns.terminated=HEADING, or for a time limit columns.truncated=HEADING."
        )
    return found


class _Finder:
    def __init__(
        self, data: Data, headings: Sequence[str], named: Mapping[str, str | None]
    ) -> None:
        self._data, self._headings = data, headings
        self._named = {_role_of(role): text for role, text in named.items()}
        self._by_role: dict[str, list[str]] = {}
        for heading in headings:
            self._by_role.setdefault(_role_of(heading), []).append(heading)

    def given(self, role: str) -> list[str] | None:
        """The columns that have just this role, or None if nothing speaks of it."""
        if role in self._named:
            text = self._named[role]
            names = [] if text is None else [text] if text in self._headings else text.split(",")
            return [self._heading(name.strip()) for name in names]
        if len(found := self._by_role.get(role, [])) > 1:
            raise UsageError(
                f"{self._data} has {len(found)} columns that could be `{role}`. Keep one."
            )
        return found or None

    def numbered(self, role: str) -> list[str]:
        """The columns of `role`, which may be numbered from 0 or from 1."""
        if (whole := self.given(role)) is not None:
            return whole
        matches = (
            re.fullmatch(rf"{re.escape(role)}_(\d{{1,9}})", each)
            for each in {*self._by_role, *self._named}
        )
        numbers = sorted(int(match[1]) for match in matches if match)
        for expected, number in enumerate(numbers, min([*numbers, 1])):
            if number != expected:
                raise UsageError(f"{self._data} has no column `{role}_{expected}`. Add it.")
        return [heading for number in numbers for heading in self.given(f"{role}_{number}") or []]

    def of_space(self, role: str, leaves: Sequence[Leaf]) -> list[str]:
        """The columns of a space. Those of a nested one are named by their keys, unless given."""
        if (whole := self.given(role)) is not None:
            return whole
        if len(leaves) == 1 and (flat := self.numbered(role)):
            return flat
        roles = [plain_heading("_".join(map(str, [role, *leaf.path]))) for leaf in leaves]
        by_leaf = [self.numbered(each) for each in roles]
        if not all(by_leaf) and (any(by_leaf) or self.numbered(role)):
            raise UsageError(
                f"{self._data} has no column for `{roles[by_leaf.index([])]}`. Add it, or list all "
                f"the columns in that space's order, with --set columns.{role}=HEADING,HEADING."
            )
        return [heading for headings in by_leaf for heading in headings]

    def _heading(self, name: str) -> str:
        alike = [each for each in self._headings if plain_heading(each) == plain_heading(name)]
        if name in alike and alike.count(name) == 1:
            return name
        if not alike:
            raise unknown(f"column of {self._data}:", name, self._headings)
        if len(alike) > 1:
            raise UsageError(
                f"{self._data} has {len(alike)} columns headed {brief(name)}. Keep one."
            )
        return alike[0]


def _role_of(heading: str) -> str:
    """A heading as the defaults spell it: `Obs[2]` and `observations2` are `observation_2`."""
    name = re.sub(r"(?<=[a-z])(?=\d+$)", "_", plain_heading(heading))
    for stem in (*_STEMS, "done", *_SYNONYMS):
        if match := re.fullmatch(rf"{stem}s?(_\w+)?", name):
            own = _SYNONYMS.get(stem, stem) + (match[1] or "")
            return _SYNONYMS.get(own, own)
    return name
