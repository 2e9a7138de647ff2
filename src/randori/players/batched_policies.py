"""Many small policies of one form, which share all the work of a turn but their own weights.

With a few rows for each, a call costs several times what the arithmetic does.
"""

from collections.abc import Callable, Mapping

import numpy as np

from randori.agents.dispatch import runs
from randori.agents.player import ActInput, ActOutput, NamedPlayer
from randori.agents.policy_agent import PolicyAgent
from randori.base.types import Array
from randori.envs.env import SeatGroup
from randori.nets.actor_critic import ActorCritic
from randori.nets.fused import mlp


class BatchedPolicies:
    """Plays, to the last bit, as those of `entrants` would whose numbers are in `held`.

    `which` gives the number of the one that is to decide each row of a turn.
    """

    memory_size = 0

    def __init__(
        self, named_players: Mapping[int, NamedPlayer], which: Callable[[ActInput], Array]
    ) -> None:
        self._which = which
        self.held: dict[int, PolicyAgent] = {}
        self._weights: dict[int, tuple[Array, Array, int]] = {}
        for number, (_, agent, greedy) in named_players.items():
            if greedy or type(agent) is not PolicyAgent or agent.memory_size:
                continue
            first, network = next(iter(self.held.values()), agent), agent.network
            alike = (agent.design, agent.group) == (first.design, first.group)
            alike &= len(agent.head.log_stds) == 0  # One head samples for them all.
            if alike and isinstance(network, ActorCritic) and network.fused:
                self.held[number] = agent
                self._weights[number] = network.policy.mlp.kernel_arguments()

    def check_fit(self, group: SeatGroup) -> None:
        """Each has been checked already."""

    def choose(self, turn: ActInput) -> ActOutput:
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
            outputs[rows] = mlp.infer(*self._weights[number], inputs)
        logits = np.ascontiguousarray(outputs[:, : first.head.size])
        samples = np.empty((len(order), first.head.parts), np.float32)
        samples[order] = first.head.sample(logits, turn.masks, turn.streams, turn.greedy)[0]
        return ActOutput(first.actions.decode(samples), turn.memory, samples=samples)
