"""A network that reads a team's global state. It helps a team to learn, and never acts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents import saving
from randori.agents.codecs import ObservationCodec
from randori.agents.network_config import require_modest, seeded
from randori.base.types import Array, State
from randori.buffers.global_state import GlobalStateSpec
from randori.envs.env import EnvSpec
from randori.learning.settings import TeamSettings
from randori.nets.encoders import Convolutions
from randori.nets.mlp import MLP
from randori.nets.network import Inputs, max_rows


def global_state_spec(layout: EnvSpec, settings: TeamSettings) -> GlobalStateSpec:
    """The form of the global states in a run."""
    return GlobalStateSpec(
        layout.whole or layout, settings.global_state == "own", settings.design()
    )


class CentralNetwork(nn.Module):
    """A perceptron of these `widths` over a state. Any images go through convolutions first."""

    def __init__(
        self, state_spec: GlobalStateSpec, widths: Sequence[int], activation: str, normalise: bool
    ) -> None:
        super().__init__()
        self.codec = codec = ObservationCodec(state_spec.form, normalise)
        features = codec.features
        with seeded(0):
            self.encoder = Convolutions(features, codec.pictures) if codec.pictures else None
        sizes = [features if self.encoder is None else self.encoder.features, *widths]
        require_modest(int(np.dot(sizes[:-1], sizes[1:])), "the widths that read the global state")
        self.mlp = MLP(sizes, activation)

    def initialise(self, generator: np.random.Generator, blind: bool) -> None:
        """As in `MLP`."""
        self.mlp.initialise(generator, blind)
        if self.encoder is not None:
            self.encoder.initialise(generator)

    def inputs(self, states: Array) -> Inputs:
        """What it reads for `states` [row]."""
        numbers, images = self.codec.encode(states)
        return Inputs(numbers, images, numbers[:, :0])

    def forward(self, inputs: Inputs) -> Tensor:
        """Outputs [row, widths[-1]]."""
        arrays = inputs.numbers, *inputs.images
        numbers, *images = (torch.from_numpy(a).to(self.mlp.weights.device) for a in arrays)
        outputs: Tensor = self.mlp(
            numbers if self.encoder is None else self.encoder(numbers, images)
        )
        return outputs

    def infer(self, inputs: Inputs) -> Array:
        """The outputs for any number of rows, without gradients."""
        parts = -(-len(inputs) // max_rows(bool(inputs.images)))
        with torch.no_grad():
            lots = np.array_split(np.arange(len(inputs)), parts)
            return np.concatenate([self(inputs.take(rows)).numpy(force=True) for rows in lots])

    def state(self) -> State:
        """Its weights and statistics."""
        return {"weights": saving.weights_of(self), "moments": self.codec.state()}

    def restore(self, state: State | None) -> None:
        """Continue from `state` if that fits. It may be another run's, with another form."""
        shapes = {name: tuple(each.shape) for name, each in self.state_dict().items()}
        if state is None or "weights" not in state:
            return
        if shapes != {name: each.shape for name, each in state["weights"].items()}:
            return
        if len(state["moments"]["mean"]) == len(self.codec.moments.mean):
            saving.load_weights(self, state["weights"], None)
            self.codec.restore(state["moments"])
