"""All that an agent does between an observation and an action, as one PyTorch module.

An agent does the steps around its network in NumPy and kernels, which cannot be traced. So they
are written here again, and tests hold the two to the same results.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from randori.agents.codecs import ActionCodec, ObservationCodec
from randori.agents.policy_agent import PolicyAgent
from randori.agents.preprocessing import FramePreprocessor, redrawn
from randori.agents.q_agent import QAgent
from randori.agents.search_agent import SearchAgent
from randori.base.types import Array
from randori.envs import masks, spaces
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf
from randori.maths.statistics import MAX_DEVIATIONS
from randori.nets.network import Inputs

_ORDER = "Each discrete entry's values lie side by side, from its first."


class TensorSpec(NamedTuple):
    """An input or an output. Its `shape` leaves out the first axis, which is the batch."""

    name: str
    type: np.dtype[Any]
    shape: tuple[int, ...]
    description: str


class ExportModule(nn.Module):
    """`forward` takes a tensor for each of `inputs`, and gives one for each of `outputs`."""

    def __init__(self, agent: PolicyAgent | SearchAgent) -> None:
        super().__init__()
        self._agent, self._group = agent, agent.group
        self.network: Any = agent.guide.network if isinstance(agent, SearchAgent) else agent.network
        observations, actions = agent.group.observations, agent.group.actions
        seats = agent.group.seats
        self.inputs, self.outputs = _ports("observation", observations), _ports("action", actions)
        keys = [n for n, leaf in enumerate(observations.leaves) if leaf.path == (masks.KEY,)]
        flat = [n for n in keys if observations.leaves[n].size == sum(actions.choices)]
        self._mask_at = flat[0] if flat and not actions.nested else len(self.inputs)
        each = (sum(actions.choices),)
        if agent.group.masked and self._mask_at == len(self.inputs):
            self.inputs.append(
                TensorSpec("mask", np.dtype(bool), each, f"True where legal. {_ORDER}")
            )
        if len(seats) > 1:
            self.inputs.append(TensorSpec("seat", np.dtype("i8"), (), f"One of {list(seats)}."))
        if actions.choices:
            self.outputs.append(
                TensorSpec("probabilities", np.dtype("f4"), each, f"To sample. {_ORDER}")
            )
        if isinstance(agent, PolicyAgent):
            self.outputs.append(
                TensorSpec("value", np.dtype("f4"), (), "The expected discounted return.")
            )
        if size := agent.memory_size:
            about = "Zeros at an episode's start, and then the last next_memory."
            self.inputs.append(TensorSpec("memory", np.dtype("f4"), (size,), about))
            about = (
                "It holds `action` as taken." if isinstance(agent, SearchAgent) else "To pass back."
            )
            self.outputs.append(TensorSpec("next_memory", np.dtype("f4"), (size,), about))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """One step of a batch of episodes."""
        given, rows = {p.name: t for p, t in zip(self.inputs, tensors, strict=True)}, tensors[0]
        parts = tensors[: len(self._group.observations.leaves)]
        legal = tensors[self._mask_at].flatten(1).bool() if self._group.masked else None
        memory = given.get("memory", torch.zeros(rows.shape[0], 0))
        seats = []
        if "seat" in given:
            seats = [(given["seat"][:, None] == torch.tensor(self._group.seats)).float()]
        step = self._plan if isinstance(self._agent, SearchAgent) else self._act
        *outputs, after = step(parts, legal, seats, memory)
        return (*outputs, *([_joined(after)] if "memory" in given else []))

    def _act(
        self, parts: Sequence[Tensor], legal: Tensor | None, seats: list[Tensor], memory: Tensor
    ) -> tuple[Any, ...]:
        agent = cast(PolicyAgent, self._agent)
        head, own = agent.network.head, agent.network_memory
        views, frames = _look(agent.preprocessor, parts, memory, own)
        columns, images = _encode(agent.observations, views)
        numbers = _joined([*columns, *seats], memory)
        outputs, values, after = self.network.step(numbers, images, memory[:, :own])
        samples, odds = [outputs[:, head.logits :]], []
        if head.logits:
            scores = head.log_probs(outputs, legal)
            spans = list(itertools.pairwise(head.edges.tolist()))
            best = torch.stack([scores[:, first:end].argmax(1) for first, end in spans], 1)
            samples.insert(0, best.float())
            sure = isinstance(agent, QAgent)
            odds = [_one_hot(best, np.diff(head.edges)) if sure else scores.exp()]
        value = values * agent.returns.scale.item() + agent.returns.mean.item()
        return *_decode(agent.actions, _joined(samples)), *odds, value, [after, *frames]

    def _plan(
        self, parts: Sequence[Tensor], legal: Tensor | None, seats: list[Tensor], memory: Tensor
    ) -> tuple[Any, ...]:
        guide, form = cast(SearchAgent, self._agent).guide, self._group.actions
        count, recent = guide.moves.count, guide.design.frames - 1
        views, frames = _look(guide.preprocessor, parts, memory, recent)
        columns, images = _encode(guide.observations, views)
        if recent:  # They are counted from 1, so that none has no column.
            columns.append(_one_hot(memory[:, :recent].long() - 1, np.full(recent, count)))
        numbers = _joined([*columns, *seats], memory)
        inputs = Inputs(*cast(Any, (numbers, tuple(images), numbers[:, :0])))
        logits = self.network.predict(self.network.represent(inputs))[:, :count]
        indices = torch.from_numpy(form.indices(guide.moves.actions(np.arange(count))))
        # [move, action] which values each move is made of.
        uses = _one_hot(indices, np.array(form.choices)) if len(form.choices) > 1 else None
        if legal is not None:
            allowed = legal if uses is None else legal.float() @ uses.T == indices.shape[1]
            logits = logits.masked_fill(~allowed, -1e30)
        move, odds = logits.argmax(1), logits.softmax(1)
        actions = _decode(ActionCodec(form), indices[move].float())
        after = [memory[:, 1:recent], move[:, None].float() + 1] * bool(recent) + frames
        return *actions, odds if uses is None else odds @ uses, after


def _ports(role: str, form: SpaceSpec) -> list[TensorSpec]:
    best = "The best action, in" if role == "action" else "As it comes, in"
    return [
        TensorSpec(
            ".".join([role, *map(str, leaf.path)]),
            np.dtype(leaf.space.dtype if isinstance(leaf.space, Box) else np.int64),
            leaf.shape,
            f"{best} {spaces.show(leaf.space)}.",
        )
        for leaf in form.leaves
    ]


def _joined(columns: Sequence[Tensor], like: Tensor | None = None) -> Tensor:
    """Side by side. Where there may be none, `like` has as many rows."""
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


def _look(
    preprocessor: FramePreprocessor, parts: Sequence[Tensor], memory: Tensor, first: int
) -> tuple[list[Tensor], list[Tensor]]:
    """As `FramePreprocessor.look`, whose own columns of `memory` begin at `first`."""
    views, after, started = [], [], memory[:, first : first + 1]
    first += 1
    for leaf, shape, part in zip(
        preprocessor.source.leaves, preprocessor.shapes, parts, strict=True
    ):
        view = part.float() if leaf.image else part.double()
        view = view if shape is None else redrawn(_planes(leaf, view), shape)
        if preprocessor.frames > 1:
            present = _flat(view, size := int(np.prod(shape or leaf.shape)))
            kept = memory[:, first : (first := first + size * (preprocessor.frames - 1))].to(
                view.dtype
            )
            earlier = torch.where(started == 0, present.repeat(1, preprocessor.frames - 1), kept)
            stack = torch.cat([earlier, present], 1)
            view = stack.reshape(stack.shape[0], preprocessor.frames, *(shape or leaf.shape))
            after.append(stack[:, size:].float())
        views.append(view)
    return views, [torch.ones_like(started), *after] if after else []


def _encode(codec: ObservationCodec, views: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """As `ObservationCodec.encode`, with the numbers not yet joined."""
    leaves, columns = codec.form.leaves, []
    if codec.boxes:
        numbers = torch.cat([_flat(views[i], leaves[i].size) for i in codec.boxes], 1)
        if codec.normalise:
            mean, scale = torch.tensor(codec.moments.mean), torch.tensor(codec.scale)
            numbers = ((numbers - mean) / scale).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        columns.append(numbers.float())
    for i in codec.discrete:
        leaf, values = leaves[i], _flat(views[i], leaves[i].size)
        if leaf.counts is None or isinstance(leaf.space, MultiBinary):
            columns.append(values.float())
        else:
            indices = values.long() - torch.tensor(leaf.starts.ravel())
            columns.append(_one_hot(indices, leaf.counts.ravel()))
    images = [_planes(leaves[i], views[i]).movedim(1, -1).to(torch.uint8) for i in codec.images]
    return columns, images


def _decode(codec: ActionCodec, samples: Tensor) -> list[Tensor]:
    """As `ActionCodec.decode`, leaf by leaf."""
    actions = []
    for each in codec.decoders:
        own = samples[:, each.columns].reshape(samples.shape[0], *each.leaf.shape)
        if each.leaf.counts is not None:
            actions.append(own.long() + torch.tensor(each.leaf.starts))
            continue
        centre, reach, low, high = map(torch.tensor, (each.centre, each.reach, each.low, each.high))
        action = torch.minimum(torch.maximum(centre + reach * own.double(), low), high)
        kind = torch.from_numpy(np.zeros(0, each.leaf.space.dtype)).dtype
        actions.append((action.round() if each.whole else action).to(kind))
    return actions
