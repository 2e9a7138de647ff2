"""What a saved agent was trained on, as its checkpoint has it."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from randori.base import secrets
from randori.base.types import State
from randori.storage.run import RunRecord, peek_record


@dataclass(frozen=True)
class Origin:
    """An agent's run, at the moment of its checkpoint. It holds no secret."""

    record: RunRecord
    env_changes: State | None  # Arguments from stages and callbacks, or None if they are unknown.
    iteration: int


def read_origin(checkpoint: Path) -> Origin | None:
    """That of the agent in a checkpoint's folder, or None if nothing says where it came from."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        # The JSON alone, since the arrays beside it may be very large.
        state = json.loads((checkpoint / "trainer.json").read_bytes())
        record = RunRecord.model_validate(state["record"]).masked()
        return Origin(record, secrets.masked(state["env_changes"]), state["ledger"]["iteration"])
    found = peek_record(checkpoint.parent.parent)  # A tracker keeps only this and the agent.
    if found is None or not checkpoint.name.isdecimal():
        return None
    return Origin(found, None, int(checkpoint.name))
