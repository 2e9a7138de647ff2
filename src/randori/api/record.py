"""`record`: a player's episodes, as a Minari dataset or as game records."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from randori.api.evaluate import EvalConfig, table_for
from randori.api.task_arguments import arguments_for
from randori.base.errors import UsageError, whole_number
from randori.base.interrupts import Interrupts
from randori.base.paths import user_path
from randori.datasets import minari_reading, tables
from randori.datasets.frames import RecordedEpisode
from randori.datasets.minari_writing import MinariWriter, destination, holds_only_datasets
from randori.datasets.record_writing import RecordWriter
from randori.evaluation.openings import opening_for
from randori.evaluation.recording import record_episodes
from randori.evaluation.terminal import TerminalRenderer
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_player, find_searching
from randori.storage import files
from randori.storage.outputs import Output

_MAX_EPISODES = 100_000_000
_OTHER_FILES = ".gz", ".json", ".txt", ".xlsx", ".hdf5", ".h5", ".npz", ".parquet"
_WRITTEN_AT_ONCE = 20  # Episodes. A full disk loses no more than these of what would have fitted.
_STEP_BYTES = 200_000  # Of all copies' observations. Their episodes are held until they all end.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recording:
    """What was written. A return is the sum over the seats that the player filled."""

    path: str
    format: str  # minari or records
    episodes: int
    frames: int  # The player's decisions.
    return_mean: float
    opening: int = 0  # Steps that were played at random at the start of each episode.


def record(
    env: EnvLike,
    player: PlayerLike,
    *,
    episodes: int,
    out: str | os.PathLike[str],
    seed: int = 0,
    greedy: bool = False,
    simulations: int | None = None,
    opponent: PlayerLike | None = None,
    seats: Sequence[int] | None = None,
    opening: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    progress: Callable[[Recording], object] | None = None,
) -> Recording:
    """Write `episodes` to the new path `out`. The other arguments are as in `evaluate`.

    That is a Minari dataset, or if it ends in .csv, .tsv or .jsonl, a list of each game's moves.
    If play is broken off, the episodes so far are kept. `progress` is told how far it has come.
    Games that would repeat one another open at random, as in `arena`. Earlier recordings are
    replaced only with `overwrite`.
    """
    count, path = whole_number("episodes", episodes, most=_MAX_EPISODES), user_path(out)
    who: dict[str, Any] = {"opponent": opponent, "seats": seats, "simulations": simulations}
    plan = EvalConfig(1, seed, greedy, max_steps, opening=opening, **who)
    suffix = path.suffix.lower()
    own = find_searching(player, plan.simulations, trust_code)
    rival = None if opponent is None else find_player(opponent, trust_code)
    if suffix in _OTHER_FILES:
        raise UsageError(
            f"Name a folder for Minari, or a .csv, .tsv or .jsonl file, and not {path}."
        )
    if not (as_records := suffix in tables.SUFFIXES):
        minari_reading.library()
        goal = destination(path)
        path = goal.path
    # Minari can list no dataset while its folder has a visible draft, whose name is no id.
    kind = {"is_folder": not as_records, "hides_drafts": not as_records and goal.is_listed}
    output = Output(path, overwrite, holds_only_datasets, is_data=True, **kind)
    task = arguments_for(env, env_args, own, rival)
    shown = own.is_human or bool(rival and rival.is_human)
    with environments.opened(env, 1, task.initial, task.changes) as one:
        size = sum(len(group.seats) * group.observations.bytes for group in one.layout.groups)
    copies = min(count, max(_STEP_BYTES // size, 1))

    done = Recording(str(path), "records" if as_records else "minari", 0, 0, 0.0)
    with contextlib.ExitStack() as held:
        batched = held.enter_context(
            environments.opened_to_play(
                env, copies, task.initial, task.changes, shown, task.one_copy
            )
        )
        table = table_for(batched, own, rival, plan)
        if (steps := plan.opening) is None:
            steps = opening_for(table, count, plan.seed, plan.max_steps, shown)
        done = replace(done, opening=steps)
        saving = contextlib.ExitStack()

        def rescue() -> None:
            saving.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
            if done.episodes:
                log.warning("The first %s episodes are in %s.", f"{done.episodes:,}", path)

        interrupts = held.enter_context(Interrupts(rescue))
        held.enter_context(saving)
        draft = saving.enter_context(output.drafted(lambda: done.episodes > 0))
        writer: RecordWriter | MinariWriter
        with output.writing():
            if as_records:
                writer = RecordWriter(draft, suffix, batched, rival is not None, steps > 0)
            else:
                seated = (table.lineups == 0).any(axis=0)
                writer = MinariWriter(draft, goal, batched, seated, own.name)
        saving.callback(files.writing(path, files.TRY_AGAIN)(writer.close))
        batches = record_episodes(
            table, count, plan.seed, plan.max_steps, [TerminalRenderer()] * shown, steps
        )
        while done.episodes < count:
            if interrupts.requested:
                raise KeyboardInterrupt
            with interrupts.abandonable():
                batch = next(batches)
            for first in range(0, len(batch), _WRITTEN_AT_ONCE):
                takes = batch[first : first + _WRITTEN_AT_ONCE]
                with output.writing():
                    writer.write(takes)
                done = _with_more(done, takes)
                if progress is not None:
                    progress(done)
    return done


def _with_more(done: Recording, takes: Sequence[RecordedEpisode]) -> Recording:
    frames = sum(int(each["span"] @ t.own[each["seat"]]) for t in takes for each in t.frames)
    total = done.return_mean * done.episodes + sum(t.returns @ t.own for t in takes)
    episodes = done.episodes + len(takes)
    mean = float(total / episodes)
    return replace(done, episodes=episodes, frames=done.frames + frames, return_mean=mean)
