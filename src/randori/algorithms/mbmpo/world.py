"""What has been learned of the environment: the real steps, and the models that fit them."""

import logging

import numpy as np
import torch

from randori.algorithms.mbmpo.fitting import fit, held_out
from randori.algorithms.mbmpo.imagined import ImaginedEnv
from randori.algorithms.mbmpo.models import Ensemble
from randori.algorithms.mbmpo.real import step_type
from randori.algorithms.mbmpo.rules import Rules
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs.shape import Group
from randori.experience.replay import Items, Replay, capacity
from randori.maths.streams import Purpose, derive

_MOST_STUDIED = 20_000_000  # Numbers in the steps of one fit. Of more, it takes a sample.

log = logging.getLogger(__name__)


class World:
    """Call `retune` first."""

    def __init__(
        self, group: Group, settings: MBMPOSettings, seed: int, device: torch.device
    ) -> None:
        self._group, self._seed = group, seed
        self.ensemble = Ensemble(group, settings.ensemble, settings.model_hidden, device)
        generator = np.random.default_rng(derive(seed, Purpose.NETWORK, 1))
        for member in range(settings.ensemble):
            self.ensemble.initialise(member, generator)
        self._replay = Replay(step_type(group), *_limits(settings))
        self.sound: list[int] = []  # The members that have been fitted, and did not diverge.

    @property
    def steps(self) -> int:
        """How many real steps it holds."""
        return self._replay.end - self._replay.first

    @property
    def ready(self) -> bool:
        """Whether it has had enough real steps to learn from."""
        return self._replay.end >= self._settings.replay_fill

    def retune(self, settings: MBMPOSettings) -> None:
        """Go on with `settings`, or raise `UsageError`."""
        if (room := capacity(self._replay.rows.dtype, _limits(settings)[1])) < settings.replay_fill:
            raise UsageError(
                f"A replay of {settings.replay_megabytes:g} MiB holds {room:,} steps of this "
                "environment. Raise `replay_megabytes`, or lower `replay_fill`."
            )
        self._rules, self._settings = Rules(self._group, settings), settings

    def add(self, steps: Array, generator: np.random.Generator) -> None:
        """Keep real `steps`."""
        self._replay = self._replay.within(*_limits(self._settings))
        ones = np.ones(len(steps), np.int64)
        self._replay.add(Items(steps, ones, ones), generator)

    def refit(self, generator: np.random.Generator) -> State:
        """Fit the members to the real steps, and return each one's metrics by its number."""
        settings, replay, ensemble = self._settings, self._replay, self.ensemble
        rows, most = np.arange(self.steps), _MOST_STUDIED // ensemble.mlp.sizes[0]
        if len(rows) > most:
            rows = generator.choice(rows, most, replace=False)
        edges = replay.first, replay.end
        held = held_out(self._seed, settings.ensemble, *edges, settings.validation_share)[:, rows]
        examples = ensemble.study(replay.read(replay.first + rows))
        found = fit(ensemble, examples, held, settings, generator)
        self.sound = np.flatnonzero(~found.diverged).tolist()
        if lost := np.flatnonzero(found.diverged).tolist():
            log.warning(
                "Models %s diverged, so the policy does not learn from them in this iteration. "
                "They start afresh in the next. If this goes on, lower `model_lr`.",
                lost,
            )
        for member in lost:
            ensemble.initialise(member, generator)
        return {
            str(member): {
                "validation_error": None if diverged else error,
                "updates": updates,
                "diverged": diverged,
            }
            for member, (error, updates, diverged) in enumerate(
                zip(*(each.tolist() for each in found), strict=True)
            )
        }

    def imagine(self) -> ImaginedEnv:
        """The sound members as an environment."""
        settings, replay = self._settings, self._replay
        held = replay.read(np.arange(replay.first, replay.end))
        starts = held["observation"]
        if settings.start_from == "first" and held["first"].any():
            starts = starts[held["first"]]
        manner = settings.imagined_envs, starts, settings.horizon, self._rules
        return ImaginedEnv(self._group, self.ensemble, self.sound, *manner)

    def state(self) -> State:
        """All but the ensemble, which goes with the agent."""
        return {"replay": self._replay.state(), "sound": list(self.sound)}

    def restore(self, aid: State | None, state: State) -> None:
        """Continue from `state`, with the ensemble in an agent's `aid` if it has one that fits."""
        if aid is not None and self.ensemble.fits(aid):
            self.ensemble.restore(aid)
        self._replay = Replay(self._replay.rows.dtype, *_limits(self._settings))
        self._replay.restore(state["replay"])
        self.sound = list(state["sound"])


def _limits(settings: MBMPOSettings) -> tuple[int, int]:
    most_bytes = int(settings.replay_megabytes * 2**20)
    return most_bytes, most_bytes  # Only the bytes bound it.
