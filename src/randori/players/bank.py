"""Many small policies of one form, which share all the work of a turn but their own weights.

With a few rows for each, a call costs several times what the arithmetic does.
"""

from collections.abc import Callable, Mapping

import numpy as np

from randori.base.types import Array
from randori.envs.shape import Group
from randori.nets import fused
from randori.nets.actor_critic import ActorCritic
from randori.players.delegation import runs
from randori.players.player import Choice, Entrant, Turn
from randori.players.policy_agent import PolicyAgent


class Bank:
    """Plays, to the last bit, as those of `entrants` would whose numbers are in `held`.

    `which` gives the number of the one that is to decide each row of a turn.
    """

    memory_size = 0

    def __init__(self, entrants: Mapping[int, Entrant], which: Callable[[Turn], Array]) -> None:
        self._which = which
        self.held: dict[int, PolicyAgent] = {}
        self._weights: dict[int, tuple[Array, Array, int]] = {}
        for number, (_, agent, greedy) in entrants.items():
            if greedy or type(agent) is not PolicyAgent or agent.memory_size:
                continue
            first, network = next(iter(self.held.values()), agent), agent.network
            alike = (agent.design, agent.group) == (first.design, first.group)
            alike &= len(agent.head.log_stds) == 0  # One head samples for them all.
            if alike and isinstance(network, ActorCritic) and network.fused:
                self.held[number] = agent
                self._weights[number] = network.policy.mlp.kernel_arguments()

    def check_fit(self, group: Group) -> None:
        """Each has been checked already."""

    def choose(self, turn: Turn) -> Choice:
        order, parts = runs(self._which(turn))
        turn, first = turn.take(order), self.held[parts[0][0]]
        sizes = self._weights[parts[0][0]][1]

        def read(agent: PolicyAgent, rows: slice) -> Array:
            return agent.inputs(
                turn.observations[rows], turn.memory[rows], turn.seats[rows]
            ).numbers

        shared = None if first.observations.moments.mean.size else read(first, slice(None))
        outputs = np.empty((len(order), sizes[-1]), np.float32)
        for number, rows in parts:
            inputs = read(self.held[number], rows) if shared is None else shared[rows]
            outputs[rows] = fused.infer(*self._weights[number], inputs)
        logits = np.ascontiguousarray(outputs[:, : first.head.size])
        samples = np.empty((len(order), first.head.parts), np.float32)
        samples[order] = first.head.sample(logits, turn.masks, turn.streams, turn.greedy)[0]
        return Choice(first.actions.decode(samples), turn.memory, samples=samples)
