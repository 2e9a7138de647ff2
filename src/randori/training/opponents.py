"""A run's opponent, teachers and outsiders. Agents are copied into it, so none can change."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from randori.agents.loading import agent_from
from randori.base.errors import UsageError, error_context
from randori.base.settings import Settings
from randori.league.lineage_config import BEST, NASH
from randori.league.pool import AGENT
from randori.league.settings import LeagueSettings, name_for
from randori.registry.players import GREEDY, PlayerLike, PlayerSpec, find_player, spec_of_agent
from randori.storage import checkpoints
from randori.storage.run import MEMBERS, ExternalPlayerRecord, Run, RunRecord

log = logging.getLogger(__name__)


def find_training_player(given: PlayerLike, trust_code: bool) -> PlayerSpec:
    """A player that is to take part in training."""
    if (found := find_player(given, trust_code)).is_human:
        raise UsageError("A human cannot play in training. Use `randori play`.")
    return found


def choose(given: PlayerLike | None, record: RunRecord) -> PlayerSpec | None:
    """The opponent that the user gave, which is also entered in `record`. "none" is no one."""
    record.opponent = record.opponent_copy = None
    if given is None or given == "none":
        return None
    found = find_training_player(given, record.trust_code)
    record.opponent = found.portable_name
    return found


def recall(run: Run, record: RunRecord) -> PlayerSpec | None:
    """The opponent that `record` names."""
    if record.opponent is None:
        return None
    try:
        return _recalled(
            run, ExternalPlayerRecord(player=record.opponent, number=record.opponent_copy), record
        )
    except UsageError as error:
        raise UsageError(f"The run's opponent is missing; give --opponent again. {error}") from None


def teachers(
    values: object, given: Mapping[str, Any], record: RunRecord, run: Run | None = None
) -> dict[str, PlayerSpec]:
    """Every teacher that the settings with these `values` name. They are entered in `record`.

    One that the run has met before stays as it was then, unless it has just been `given` again.
    """
    found, fresh = {}, set(_teachers_in(given))
    for name in _teachers_in(values):
        with error_context("`teacher`"):
            if run is not None and name in record.teachers and name not in fresh:
                found[name] = _recalled(run, record.teachers[name], record)
            elif name not in found:
                found[name] = find_training_player(name, record.trust_code)
                record.teachers[name] = ExternalPlayerRecord(player=found[name].portable_name)
    return found


def outsiders(
    settings: Settings, opponent: PlayerLike | None, record: RunRecord, run: Run | None = None
) -> tuple[Settings, dict[str, PlayerSpec]]:
    """A league's `settings` with portable names for its outsiders, and each of them by its key.

    Any `opponent` is one more. One that has joined `run` stays as it was, or is left out if it has
    been lost since. A run that is no league has none.
    """
    if not isinstance(settings, LeagueSettings):
        return settings, {}
    before = {} if run is None else record.settings["outsiders"]
    named, found = before | settings.outsiders, {}
    if opponent not in (None, "none"):
        external = find_training_player(opponent, record.trust_code)
        taken = {name.lower() for name in [*named, *settings.lineages, BEST, NASH]}
        stem = name_for(external.name)
        names = (f"{stem}_{n}" if n > 1 else stem for n in itertools.count(1))
        if external.agent is not None or external.portable_name not in named.values():
            found[next(name for name in names if name.lower() not in taken)] = external
    for name, player in named.items():
        if run is None or player != before.get(name):
            with error_context(f"The outsider {name}"):
                found[name] = find_training_player(player, record.trust_code)
            continue
        try:
            if checkpoints.holds(run.folder / MEMBERS / name, AGENT):
                found[name] = replace(
                    find_player(f"{run.folder}#{name}", True), portable_name=player
                )
            else:
                found[name] = find_training_player(player, record.trust_code)
        except UsageError as error:
            advice = f"If its file has moved, give --set outsiders.{name}=FILE.py:NAME."
            log.warning("%s The league goes on without %s. %s", error, name, advice)
    portable_names = {name: external.portable_name for name, external in found.items()}
    return settings.revised({"outsiders": named | portable_names}), found


def copy_into_run(
    opponent: PlayerSpec | None, teachers: Mapping[str, PlayerSpec], run: Run, record: RunRecord
) -> None:
    """Copy those that are agents into `run`, unless they came from there."""
    before = record.model_dump()
    if opponent is not None and record.opponent_copy is None:
        record.opponent_copy = _copied(opponent, run)
    for name, teacher in teachers.items():
        if record.teachers[name].number is None:
            record.teachers[name].number = _copied(teacher, run)
    if record.model_dump() != before:
        run.write_record(record)


def _copied(player: PlayerSpec, run: Run) -> int | None:
    if player.agent is None:
        return None
    number = 1 + max((int(each.name) for each in run.opponents.newest_first()), default=0)
    run.opponents.write(number, {"agent": player.agent.state()})
    return number


def _recalled(run: Run, external: ExternalPlayerRecord, record: RunRecord) -> PlayerSpec:
    if external.number is None:
        return find_player(external.player, record.trust_code)
    saved = checkpoints.read(run.opponents.place_of(external.number), ["agent"])
    found = spec_of_agent(
        external.player, agent_from(saved.parts["agent"], trust_code=True), external.player
    )
    return replace(found, greedy=external.player.startswith(GREEDY))


def _teachers_in(values: Any) -> Iterator[str]:
    """The teachers that settings name: at the top level, in stages and in lineages."""
    if isinstance(values, list | tuple):
        for each in values:
            yield from _teachers_in(each)
    for name, value in values.items() if isinstance(values, Mapping) else ():
        if str(name).rpartition(".")[2] == "teacher" and isinstance(value, str):
            if value.lower() not in ("none", "null"):
                yield value
        elif not str(name).endswith("_args") and name != "outsiders":
            yield from _teachers_in(value)
