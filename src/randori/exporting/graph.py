"""An agent's whole path from observation to action, as one PyTorch module that can be traced.

An agent preprocesses, encodes and decodes in NumPy and kernels, and only PyTorch can be traced. So
those steps are restated here, and tests hold the two to the same results. The networks are not
restated.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from randori.agents.codecs import ActionCodec, ObservationCodec
from randori.agents.muzero_model import MuZeroModel
from randori.agents.policy_agent import PolicyAgent
from randori.agents.preprocessing import FramePreprocessor
from randori.agents.search_agent import SearchAgent
from randori.base.types import Array
from randori.envs import masks, spaces
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf
from randori.maths.images import LUMA, overlaps
from randori.maths.statistics import MAX_DEVIATIONS
from randori.maths.support import EPSILON, squeeze
from randori.nets.network import Inputs

_EXACT = 2**24  # Whole numbers up to here are exact in float32.
_MASK_ORDER = "The values of each discrete action dimension are concatenated in order."


class TensorSpec(NamedTuple):
    """An input or an output. Its `shape` leaves out the first axis, which is the batch."""

    name: str
    type: np.dtype[Any]
    shape: tuple[int, ...]
    description: str


class ExportModule(nn.Module):
    """The module to export. It takes a tensor for each of `inputs`, and gives its `outputs`."""

    def __init__(self, agent: PolicyAgent | SearchAgent) -> None:
        super().__init__()
        self._agent = agent
        self._group = agent.group
        self.network: Any = agent.model.network if isinstance(agent, SearchAgent) else agent.network
        observations, actions = agent.group.observations, agent.group.actions
        seats = agent.group.seats
        self.inputs = _tensor_specs("observation", observations)
        self.outputs = _tensor_specs("action", actions)
        # An observation that holds a flat mask needs no input for one.
        named_masks = [n for n, leaf in enumerate(observations.leaves) if leaf.path == (masks.KEY,)]
        flat = [n for n in named_masks if observations.leaves[n].size == sum(actions.choices)]
        self._mask_index = flat[0] if flat and not actions.nested else len(self.inputs)
        mask_shape = (sum(actions.choices),)
        if agent.group.masked and self._mask_index == len(self.inputs):
            self.inputs.append(
                TensorSpec("mask", np.dtype(bool), mask_shape, f"True where legal. {_MASK_ORDER}")
            )
        if len(seats) > 1:
            self.inputs.append(TensorSpec("seat", np.dtype("i8"), (), f"One of {list(seats)}."))
        if actions.choices:
            self.outputs.append(
                TensorSpec(
                    "probabilities", np.dtype("f4"), mask_shape, f"The policy's. {_MASK_ORDER}"
                )
            )
        self.outputs.append(
            TensorSpec("value", np.dtype("f4"), (), "The expected discounted return.")
        )
        if size := agent.memory_size:
            description = "Zeros at an episode's start, and then the last next_memory."
            self.inputs.append(TensorSpec("memory", np.dtype("f4"), (size,), description))
            description = (
                "The hidden state, assuming that `action` is taken."
                if isinstance(agent, SearchAgent)
                else "The hidden state, to pass as the next step's memory."
            )
            self.outputs.append(TensorSpec("next_memory", np.dtype("f4"), (size,), description))
        if isinstance(agent, SearchAgent):  # Last, so that the others are where a policy's are.
            description = "The expected discounted return of each seat."
            self.outputs.append(TensorSpec("values", np.dtype("f4"), (len(seats),), description))
            if agent.design.dynamics:
                shape, description = state_shape(agent.model), "The input of the dynamics."
                self.outputs.append(TensorSpec("state", np.dtype("f4"), shape, description))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """One step of a batch of episodes."""
        by_name = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        parts = tensors[: len(self._group.observations.leaves)]
        mask = tensors[self._mask_index].flatten(1).bool() if self._group.masked else None
        memory = by_name.get("memory", torch.zeros(tensors[0].shape[0], 0))
        seats = []
        if "seat" in by_name:
            seats = [(by_name["seat"][:, None] == torch.tensor(self._group.seats)).float()]
        step = self._act_without_search if isinstance(self._agent, SearchAgent) else self._act
        *outputs, next_memory, for_search = step(parts, mask, seats, memory)
        return (*outputs, *([_concat(next_memory)] if "memory" in by_name else []), *for_search)

    def _act(
        self, parts: Sequence[Tensor], mask: Tensor | None, seats: list[Tensor], memory: Tensor
    ) -> tuple[Any, ...]:
        """The actions, probabilities, value and parts of the next memory of a `PolicyAgent`."""
        agent = cast(PolicyAgent, self._agent)
        head = agent.network.head
        hidden_size = agent.network_memory
        model_inputs, frames = _preprocess(agent.preprocessor, parts, memory, hidden_size)
        columns, images = _encode(agent.observations, model_inputs)
        features = _concat([*columns, *seats], memory)
        outputs, values, next_memory = self.network.step(features, images, memory[:, :hidden_size])
        samples = [head.means(outputs)]
        probs = []
        if head.logits:
            log_probs = head.log_probs(outputs, mask)
            spans = list(itertools.pairwise(head.edges.tolist()))
            best = torch.stack([log_probs[:, first:end].argmax(1) for first, end in spans], 1)
            samples.insert(0, best.float())
            is_greedy = not agent.samples_actions
            probs = [_one_hot(best, np.diff(head.edges)) if is_greedy else log_probs.exp()]
        value = values * agent.returns.scale.item() + agent.returns.mean.item()
        actions = _decode(agent.actions, _concat(samples))
        return *actions, *probs, value, [next_memory, *frames], []

    def _act_without_search(
        self, parts: Sequence[Tensor], mask: Tensor | None, seats: list[Tensor], memory: Tensor
    ) -> tuple[Any, ...]:
        """As `_act` from the prior policy, and then what a search needs."""
        model = cast(SearchAgent, self._agent).model
        space_spec = self._group.actions
        count = model.moves.count
        past_actions = model.design.frames - 1
        model_inputs, frames = _preprocess(model.preprocessor, parts, memory, past_actions)
        columns, images = _encode(model.observations, model_inputs)
        if past_actions:  # They are counted from 1, so that none has no column.
            columns.append(
                _one_hot(memory[:, :past_actions].long() - 1, np.full(past_actions, count))
            )
        features = _concat([*columns, *seats], memory)
        inputs = Inputs(*cast(Any, (features, tuple(images), features[:, :0])))
        states = self.network.represent(inputs)
        logits, value_logits = self.network.sizes.unpack_prediction(self.network.predict(states))
        values = expected_values(model, value_logits)
        movers = seats[0].argmax(1) if seats else torch.zeros_like(values[:, 0], dtype=torch.long)
        for_search = [by_seat(values, movers), *([states] if model.design.dynamics else [])]
        indices = torch.from_numpy(space_spec.indices(model.moves.actions(np.arange(count))))
        # [move, action] which values each move is made of.
        components = (
            _one_hot(indices, np.array(space_spec.choices)) if len(space_spec.choices) > 1 else None
        )
        if mask is not None:
            allowed = (
                mask if components is None else mask.float() @ components.T == indices.shape[1]
            )
            logits = logits.masked_fill(~allowed, -1e30)
        move = logits.argmax(1)
        probs = logits.softmax(1)
        actions = _decode(ActionCodec(space_spec), indices[move].float())
        history = [memory[:, 1:past_actions], move[:, None].float() + 1] if past_actions else []
        next_memory = history + frames
        probs = probs if components is None else probs @ components
        return *actions, probs, values[:, 0], next_memory, for_search


class MixtureModule(nn.Module):
    """The module for a mixture. Every member is computed, and one more input picks among them."""

    def __init__(self, members: Sequence[ExportModule], shares: Array) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self._edges = np.cumsum(shares)[:-1].tolist()
        description = "Uniform from 0 to 1, and kept for a whole episode. It picks the member."
        self.inputs = [*members[0].inputs, TensorSpec("draw", np.dtype("f4"), (), description)]
        self.outputs = members[0].outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """One step of a batch of episodes."""
        *inputs, draws = tensors
        outputs = self.members[0](*inputs)
        for edge, member in zip(self._edges, self.members[1:], strict=True):
            outputs = tuple(
                torch.where((draws >= edge).reshape(-1, *[1] * (own.ndim - 1)), own, earlier)
                for own, earlier in zip(member(*inputs), outputs, strict=True)
            )
        return cast(tuple[Tensor, ...], outputs)


def state_shape(model: MuZeroModel) -> tuple[int, ...]:
    """The shape of one of MuZero's hidden states."""
    inputs = model.inputs(np.zeros(1, model.input_dtype))
    return tuple(model.network.initial_inference(inputs)[0].shape[1:])


def expected_values(model: MuZeroModel, logits: Tensor) -> Tensor:
    """As `Support.read`: the values [row, seat] for `logits` [row, seat * bin], in turn order."""
    bins, unit, reach, _ = model.support
    atoms = torch.linspace(-1, 1, bins) * squeeze(reach / unit)
    means = (logits.reshape(logits.shape[0], model.seats, bins).softmax(2) * atoms).sum(2)
    # `stretch`, rearranged so that float32 subtracts no nearly equal numbers.
    sizes = means.abs()
    linear = 1 + 2 * EPSILON
    excess = 2 * sizes / (linear + (linear**2 + 4 * EPSILON * sizes).sqrt())
    return unit * means.sign() * excess * (excess + 2)


def by_seat(values: Tensor, movers: Tensor) -> Tensor:
    """`values` [row, place], which are in turn order from `movers` [row], as [row, seat]."""
    seats = values.shape[1]
    return values.gather(1, (torch.arange(seats) + seats - movers[:, None]) % seats)


def _needs_float64(leaf: Leaf) -> bool:
    """Whether float32 could not hold every value of a space exactly."""
    space = leaf.space
    if not isinstance(space, Box):
        return bool(leaf.counts is not None and (abs(leaf.starts) + leaf.counts).max() > _EXACT)
    if space.dtype.kind == "f":
        return bool(space.dtype.itemsize > 4)
    return bool(np.abs(np.array([space.low, space.high], float)).max() > _EXACT)


def _tensor_specs(role: str, space_spec: SpaceSpec) -> list[TensorSpec]:
    best = "The best action, in" if role == "action" else "As it comes, in"
    return [
        TensorSpec(
            ".".join([role, *map(str, leaf.path)]),
            np.dtype(leaf.space.dtype if isinstance(leaf.space, Box) else np.int64),
            leaf.shape,
            f"{best} {spaces.show(leaf.space)}.",
        )
        for leaf in space_spec.leaves
    ]


def _concat(columns: Sequence[Tensor], like: Tensor | None = None) -> Tensor:
    """The `columns` side by side. If all may be empty, `like` gives the number of rows."""
    kept = [each for each in columns if each.shape[1]]
    return torch.cat(kept, 1) if kept or like is None else like[:, :0]


def _flat(values: Tensor, size: int) -> Tensor:
    return values.reshape(values.shape[0], size)


def _one_hot(indices: Tensor, counts: Array) -> Tensor:
    """[row, value] for `indices` [row, entry], where each entry has its own count of values."""
    entries = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
    values = torch.from_numpy(np.concatenate([np.arange(count) for count in counts]))
    return (indices[:, entries] == values).float()


def _planes(leaf: Leaf, images: Tensor) -> Tensor:
    assert leaf.image is not None
    moved = images.movedim(-1, -3) if leaf.channels_last else images
    return moved.reshape(images.shape[0], *leaf.image)


def _preprocess(
    preprocessor: FramePreprocessor, parts: Sequence[Tensor], memory: Tensor, first: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The preprocessor's resizing and frame stacking. Its `memory` begins at column `first`."""
    model_inputs = []
    next_memory = []
    started = memory[:, first : first + 1]  # 0 at an episode's first step.
    first += 1
    for leaf, shape, part in zip(
        preprocessor.source.leaves, preprocessor.shapes, parts, strict=True
    ):
        model_input = part.double() if _needs_float64(leaf) else part.float()
        model_input = model_input if shape is None else _resized(_planes(leaf, model_input), shape)
        if preprocessor.frames > 1:
            size = int(np.prod(shape or leaf.shape))
            frame = _flat(model_input, size)
            end = first + size * (preprocessor.frames - 1)
            kept = memory[:, first:end].to(model_input.dtype)
            first = end
            earlier = torch.where(started == 0, frame.repeat(1, preprocessor.frames - 1), kept)
            stack = torch.cat([earlier, frame], 1)
            model_input = stack.reshape(stack.shape[0], preprocessor.frames, *(shape or leaf.shape))
            next_memory.append(stack[:, size:].float())
        model_inputs.append(model_input)
    return model_inputs, [torch.ones_like(started), *next_memory] if next_memory else []


def _resized(planes: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`randori.maths.images.resized` in PyTorch, as whole floats."""
    if shape[0] < planes.shape[1]:
        red, green, blue = planes.unflatten(1, (shape[0], 3)).unbind(2)
        planes = (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])
    if shape[1:] != planes.shape[2:]:
        down, across = map(torch.from_numpy, map(overlaps, shape[1:], planes.shape[2:]))
        planes = down @ (planes.float() @ across.T)
    return planes.round_()


def _encode(
    codec: ObservationCodec, model_inputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The feature columns and the images, as `ObservationCodec` computes them."""
    leaves = codec.form.leaves
    columns = []
    if codec.boxes:
        is_double = any(model_inputs[i].dtype == torch.float64 for i in codec.boxes)
        dtype = torch.float64 if is_double else torch.float32
        flat = [_flat(model_inputs[i], leaves[i].size).to(dtype) for i in codec.boxes]
        features = torch.cat(flat, 1)
        if codec.normalise:
            # The mean is taken off in two parts, so that rounding it to float32 loses nothing.
            rounded = codec.moments.mean.astype(np.float32)
            parts = rounded, codec.moments.mean - rounded, codec.scale
            mean, rest, scale = (torch.tensor(each, dtype=dtype) for each in parts)
            features = ((features - mean - rest) / scale).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        columns.append(features.float())
    for i in codec.discrete:
        leaf = leaves[i]
        values = _flat(model_inputs[i], leaf.size)
        if leaf.counts is None or isinstance(leaf.space, MultiBinary):
            columns.append(values.float())
        else:
            indices = values.long() - torch.tensor(leaf.starts.ravel())
            columns.append(_one_hot(indices, leaf.counts.ravel()))
    images = [
        _planes(leaves[i], model_inputs[i]).movedim(1, -1).to(torch.uint8) for i in codec.images
    ]
    return columns, images


def _decode(codec: ActionCodec, samples: Tensor) -> list[Tensor]:
    """As `ActionCodec.decode`, leaf by leaf."""
    actions = []
    for decoder in codec.decoders:
        leaf_samples = samples[:, decoder.columns].reshape(samples.shape[0], *decoder.leaf.shape)
        if decoder.leaf.counts is not None:
            actions.append(leaf_samples.long() + torch.tensor(decoder.leaf.starts))
            continue
        floats = torch.float64 if _needs_float64(decoder.leaf) else torch.float32
        bounds = decoder.centre, decoder.reach, decoder.low, decoder.high
        centre, reach, low, high = (torch.tensor(each, dtype=floats) for each in bounds)
        action = torch.minimum(torch.maximum(centre + reach * leaf_samples.to(floats), low), high)
        dtype = torch.from_numpy(np.zeros(0, decoder.leaf.space.dtype)).dtype
        actions.append((action.round() if decoder.whole else action).to(dtype))
    return actions
