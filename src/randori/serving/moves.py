"""The answers to `/v1/move`: a player's move in the position that a list of moves leads to."""

import contextlib
import itertools
import logging
import queue
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import TypeAdapter

from randori.agents.options import PlayerOptions
from randori.base.errors import BrokenEnvError, UsageError, describe
from randori.base.types import State
from randori.datasets.replaying import has_chance
from randori.envs.env import Env
from randori.evaluation.analysis import PositionAnalyser
from randori.evaluation.playthrough import require_discrete_actions
from randori.maths.rng import Purpose, derive, spawn
from randori.maths.sampling import sample_categorical
from randori.registry.players import PlayerSpec
from randori.serving.messages import MoveCall, RequestError

_OPENING = TypeAdapter(MoveCall).validate_python({"moves": [], "seed": "0x0"})

log = logging.getLogger(__name__)


class MoveService:
    """A player of whole positions. Each of `envs` serves one thread at a time.

    `get_player` gives the player as it is now, since a run may be followed.
    """

    def __init__(
        self, envs: Sequence[Env], get_player: Callable[[], PlayerSpec], greedy: bool, seed: int
    ) -> None:
        require_discrete_actions(envs[0])
        self.threads = len(envs)
        self._get_player, self._greedy, self._seed = get_player, greedy, seed
        self._has_chance = has_chance(envs[0])
        self._numbers = itertools.count()
        self._idle: queue.SimpleQueue[Env] = queue.SimpleQueue()
        for env in envs:
            with contextlib.suppress(RequestError):  # Load the kernels before a client waits.
                self._answer(env, _OPENING, PlayerOptions())
            self._idle.put(env)

    def answer(self, call: MoveCall, options: PlayerOptions) -> State:
        """The reply to `call`. It may be slow."""
        env = self._idle.get()
        try:
            return self._answer(env, call, options)
        except RequestError:
            raise
        except Exception as error:  # The user's own code, which no request should be able to stop.
            log.warning("The game or the player failed: %s", describe(error))
            raise RequestError(500, "player", "it failed. See the server's log.") from None
        finally:
            self._idle.put(env)

    def _answer(self, env: Env, call: MoveCall, options: PlayerOptions) -> State:
        try:
            player = self._get_player().with_options(options).seat(env, self._greedy)
        except UsageError as error:
            raise RequestError(422, next(iter(options.given()), "player"), str(error)) from None
        seed = derive(self._seed, Purpose.PLAYERS, next(self._numbers))
        env_seed = None if call.seed is None else int(call.seed, 16)
        analyser = PositionAnalyser(env, player, seed, env_seed)
        try:
            actions = analyser.read_one(list(map(str, call.moves)))
        except BrokenEnvError:
            raise
        except UsageError as error:
            if not (self._has_chance and analyser.is_live and env_seed is None):
                raise RequestError(422, "moves", str(error)) from None
        if self._has_chance and analyser.is_live and env_seed is None:
            reason = "moves do not settle this game's luck. Give the seed of the game's record."
            raise RequestError(422, "seed", reason)

        analysis, is_sampled = analyser.analyse_one(actions)
        action = analysis.action
        if is_sampled:
            index = sample_categorical(np.array([analysis.probabilities]), spawn(seed, 1))[0]
            action = int(index + env.layout.group_of(analysis.seat).actions.leaves[0].starts)
        return {
            "action": action,
            "probabilities": analysis.probabilities,
            "value": analysis.value,
            "seat": analysis.seat,
        }
