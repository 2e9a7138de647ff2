"""Many small policies of one architecture, played as one batch.

In a league each opponent has only a few rows of a turn. Encoding and sampling then cost several
times what the network does, so those are done once for all.
"""

from collections.abc import Callable, Mapping

import numpy as np

from randori.agents.dispatch import group_by_index
from randori.agents.player import ActInput, ActOutput, NamedPlayer
from randori.agents.policy_agent import PolicyAgent
from randori.base.types import Array
from randori.envs.env import SeatGroup
from randori.nets.actor_critic import ActorCritic
from randori.nets.fused import mlp


class BatchedPolicies:
    """A player that stands in for those of `named_players` that can be batched, bit for bit.

    Those are in `agents`, by their ids. `player_ids` gives the id that is to decide each row of a
    turn.
    """

    memory_size = 0

    def __init__(
        self, named_players: Mapping[int, NamedPlayer], player_ids: Callable[[ActInput], Array]
    ) -> None:
        self._player_ids = player_ids
        self.agents: dict[int, PolicyAgent] = {}
        self._weights: dict[int, tuple[Array, Array, int]] = {}
        for player_id, (_, agent, greedy) in named_players.items():
            if greedy or type(agent) is not PolicyAgent or agent.memory_size:
                continue
            first = next(iter(self.agents.values()), agent)
            network = agent.network
            is_compatible = (agent.design, agent.group) == (first.design, first.group)
            is_compatible &= len(agent.head.log_stds) == 0  # One distribution samples for them all.
            if is_compatible and isinstance(network, ActorCritic) and network.fused:
                self.agents[player_id] = agent
                self._weights[player_id] = network.policy.mlp.kernel_arguments()

    def check_fit(self, group: SeatGroup) -> None:
        """Each has been checked already."""

    def choose(self, turn: ActInput) -> ActOutput:
        order, parts = group_by_index(self._player_ids(turn))
        turn = turn.take(order)
        first_id = parts[0][0]
        first = self.agents[first_id]
        sizes = self._weights[first_id][1]

        def features(agent: PolicyAgent, rows: slice) -> Array:
            return agent.inputs(
                turn.observations[rows], turn.memory[rows], turn.seats[rows]
            ).features

        # Without observation statistics, every agent encodes alike.
        is_shared = first.observations.moments.mean.size == 0
        shared = features(first, slice(None)) if is_shared else None
        outputs = np.empty((len(order), sizes[-1]), np.float32)
        for player_id, rows in parts:
            inputs = features(self.agents[player_id], rows) if shared is None else shared[rows]
            outputs[rows] = mlp.infer(*self._weights[player_id], inputs)
        logits = np.ascontiguousarray(outputs[:, : first.head.size])
        samples = np.empty((len(order), first.head.parts), np.float32)
        samples[order] = first.head.sample(logits, turn.masks, turn.streams, turn.greedy)[0]
        return ActOutput(first.actions.decode(samples), turn.memory, samples=samples)
