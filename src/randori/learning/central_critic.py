"""A network over a team's global state: MAPPO's critic, or QMIX's mixer. It never acts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents import saving
from randori.agents.codecs import ObservationCodec
from randori.agents.network_config import require_network_fits, seeded
from randori.base.types import Array, State
from randori.buffers.global_state import GlobalStateSpec
from randori.envs.env import EnvSpec
from randori.learning.batch import inference_chunks
from randori.learning.settings import TeamSettings
from randori.nets.encoders import Convolutions
from randori.nets.mlp import MLP
from randori.nets.network import Inputs


def global_state_spec(env_spec: EnvSpec, settings: TeamSettings) -> GlobalStateSpec:
    """The space of the global states in a run."""
    return GlobalStateSpec(
        env_spec.whole or env_spec, settings.global_state == "own", settings.design()
    )


class CentralNetwork(nn.Module):
    """An MLP of these `widths` over a global state. Any images go through convolutions first."""

    def __init__(
        self, state_spec: GlobalStateSpec, widths: Sequence[int], activation: str, normalise: bool
    ) -> None:
        super().__init__()
        self.codec = codec = ObservationCodec(state_spec.form, normalise)
        features = codec.features
        with seeded(0):
            self.encoder = Convolutions(features, codec.image_specs) if codec.image_specs else None
        sizes = [features if self.encoder is None else self.encoder.features, *widths]
        require_network_fits(
            int(np.dot(sizes[:-1], sizes[1:])),
            "the layer sizes of the network that reads the global state",
        )
        self.mlp = MLP(sizes, activation)

    def initialise(self, generator: np.random.Generator, zero_last_layer: bool) -> None:
        """Draw the first weights, as `MLP.initialise` does."""
        self.mlp.initialise(generator, zero_last_layer)
        if self.encoder is not None:
            self.encoder.initialise(generator)

    def inputs(self, states: Array) -> Inputs:
        """The encoded inputs for `states` [row]."""
        features, images = self.codec.encode(states)
        return Inputs(features, images, features[:, :0])

    def forward(self, inputs: Inputs) -> Tensor:
        """Outputs [row, widths[-1]]."""
        arrays = inputs.features, *inputs.images
        features, *images = (torch.from_numpy(a).to(self.mlp.weights.device) for a in arrays)
        outputs: Tensor = self.mlp(
            features if self.encoder is None else self.encoder(features, images)
        )
        return outputs

    def infer(self, inputs: Inputs) -> Array:
        """The outputs for any number of rows, without gradients."""
        with torch.no_grad():
            chunks = inference_chunks(inputs)
            return np.concatenate([self(inputs.take(rows)).numpy(force=True) for rows in chunks])

    def state(self) -> State:
        """Its weights and statistics."""
        return {"weights": saving.weights_of(self), "moments": self.codec.state()}

    def restore(self, state: State | None) -> None:
        """Continue from `state` if that fits. It may be another run's, with other shapes."""
        shapes = {name: tuple(each.shape) for name, each in self.state_dict().items()}
        if state is None or "weights" not in state:
            return
        if shapes != {name: each.shape for name, each in state["weights"].items()}:
            return
        if len(state["moments"]["mean"]) == len(self.codec.moments.mean):
            saving.load_weights(self, state["weights"], None)
            self.codec.restore(state["moments"])
