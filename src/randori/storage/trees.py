"""State trees as JSON and safetensors, neither of which can run code when it is loaded."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from randori.base.types import Array, Shard, State

_ARRAY, _SHARD = "$array", "$shard"


def encode(tree: State, store: Callable[[Shard], str]) -> tuple[bytes, bytes]:
    """The tree as JSON in which each array is {"$array": name}, and the arrays by those names.

    Each shard is {"$shard": name}, with the name that `store` gives it.
    """
    arrays: dict[str, Array] = {}

    def strip(node: Any, name: str) -> Any:
        if isinstance(node, np.ndarray):
            arrays[name] = np.require(node, requirements="C")
            return {_ARRAY: name}
        if isinstance(node, Shard):
            return {_SHARD: store(node)}
        if isinstance(node, dict):
            return {key: strip(value, f"{name}/{key}".lstrip("/")) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [strip(value, f"{name}/{index}") for index, value in enumerate(node)]
        return node.item() if isinstance(node, np.generic) else node

    # One line, so that a tool that converts line ends cannot spoil its checksum.
    text = json.dumps(strip(tree, ""), allow_nan=False)
    return text.encode(), safetensors.numpy.save(arrays)


def with_shards(tree: Any, replace: Callable[[Shard], Shard]) -> Any:
    """A copy of `tree` with each shard passed through `replace`. Other leaves are shared."""
    if isinstance(tree, dict):
        return {key: with_shards(value, replace) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [with_shards(value, replace) for value in tree]
    return replace(tree) if isinstance(tree, Shard) else tree


def decode(text: bytes, tensors: bytes, find: Callable[[str], Shard]) -> State:
    """The tree that `encode` was given, with tuples as lists."""
    arrays = safetensors.numpy.load(tensors)

    def fill(node: State) -> Any:
        if _SHARD in node:
            return find(node[_SHARD])
        return arrays[node[_ARRAY]].copy() if _ARRAY in node else node

    tree: State = json.loads(text, object_hook=fill)
    return tree
