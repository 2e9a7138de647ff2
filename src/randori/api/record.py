"""The `record` function: a player's episodes, as a Minari dataset or as game records."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from randori.api.evaluate import EvalConfig, runner_for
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
from randori.registry.env_arguments import arguments_for
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_player, find_with_simulations
from randori.storage import files
from randori.storage.outputs import Output

_MAX_EPISODES = 100_000_000
_OTHER_FILES = ".gz", ".json", ".txt", ".xlsx", ".hdf5", ".h5", ".npz", ".parquet"
_EPISODES_PER_WRITE = (
    20  # Episodes. A full disk loses no more than these of what would have fitted.
)
_MAX_STEP_BYTES = (
    200_000  # Of all copies' observations. Their episodes are held until they all end.
)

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
    count = whole_number("episodes", episodes, most=_MAX_EPISODES)
    path = user_path(out)
    config = EvalConfig(
        episodes=1,
        seed=seed,
        greedy=greedy,
        max_steps=max_steps,
        opening=opening,
        opponent=opponent,
        seats=seats,
        simulations=simulations,
    )
    suffix = path.suffix.lower()
    player_spec = find_with_simulations(player, config.simulations, trust_code)
    opponent_spec = None if opponent is None else find_player(opponent, trust_code)
    if suffix in _OTHER_FILES:
        raise UsageError(
            f"Name a folder for Minari, or a .csv, .tsv or .jsonl file, and not {path}."
        )
    as_records = suffix in tables.SUFFIXES
    if not as_records:
        minari_reading.import_minari()
        goal = destination(path)
        path = goal.path
    # Minari can list no dataset while its folder has a visible draft, whose name is no id.
    kind = {"is_folder": not as_records, "hides_drafts": not as_records and goal.is_listed}
    output = Output(path, overwrite, holds_only_datasets, is_data=True, **kind)
    env_arguments = arguments_for(env, env_args, player_spec, opponent_spec, trust_code=trust_code)
    shown = player_spec.is_human or bool(opponent_spec and opponent_spec.is_human)
    with environments.opened(env, 1, env_arguments.initial, env_arguments.changes) as instance:
        size = sum(len(group.seats) * group.observations.bytes for group in instance.layout.groups)
    copies = min(count, max(_MAX_STEP_BYTES // size, 1))

    recording = Recording(str(path), "records" if as_records else "minari", 0, 0, 0.0)
    with contextlib.ExitStack() as stack:
        batched = stack.enter_context(
            environments.opened_to_play(
                env,
                copies,
                env_arguments.initial,
                env_arguments.changes,
                shown,
                env_arguments.one_copy,
            )
        )
        runner = runner_for(batched, player_spec, opponent_spec, config)
        opening_steps = config.opening
        if opening_steps is None:
            opening_steps = opening_for(runner, count, config.seed, config.max_steps, shown)
        recording = replace(recording, opening=opening_steps)
        saving = contextlib.ExitStack()

        def rescue() -> None:
            saving.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
            if recording.episodes:
                log.warning("The first %s episodes are in %s.", f"{recording.episodes:,}", path)

        interrupts = stack.enter_context(Interrupts(rescue))
        stack.enter_context(saving)
        draft = saving.enter_context(output.drafted(lambda: recording.episodes > 0))
        writer: RecordWriter | MinariWriter
        with output.writing():
            if as_records:
                writer = RecordWriter(
                    draft, suffix, batched, opponent_spec is not None, opening_steps > 0
                )
            else:
                seated = (runner.lineups == 0).any(axis=0)
                writer = MinariWriter(draft, goal, batched, seated, player_spec.name)
        saving.callback(files.writing(path, files.TRY_AGAIN)(writer.close))
        observers = [TerminalRenderer()] if shown else []
        batches = record_episodes(
            runner, count, config.seed, config.max_steps, observers, opening_steps
        )
        while recording.episodes < count:
            if interrupts.requested:
                raise KeyboardInterrupt
            with interrupts.abandonable():
                batch = next(batches)
            for first in range(0, len(batch), _EPISODES_PER_WRITE):
                recorded = batch[first : first + _EPISODES_PER_WRITE]
                with output.writing():
                    writer.write(recorded)
                recording = _with_more(recording, recorded)
                if progress is not None:
                    progress(recording)
    return recording


def _with_more(recording: Recording, recorded: Sequence[RecordedEpisode]) -> Recording:
    frames = sum(int(each["span"] @ t.own[each["seat"]]) for t in recorded for each in t.frames)
    total = recording.return_mean * recording.episodes + sum(t.returns @ t.own for t in recorded)
    episodes = recording.episodes + len(recorded)
    mean = float(total / episodes)
    return replace(recording, episodes=episodes, frames=recording.frames + frames, return_mean=mean)
