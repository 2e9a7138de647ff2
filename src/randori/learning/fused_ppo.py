"""The calls of PPO's kernels, from a network and a batch.

The kernels are in files of their own, which another process can compile without importing PyTorch.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from randori.base.threads import parallel_map
from randori.base.types import Array
from randori.learning.batch import Batch, minibatch_edges
from randori.learning.fused_ppo_epochs import SharedArrays, run_epochs
from randori.learning.fused_ppo_loss import (
    TERMS,
    BatchArrays,
    Coefficients,
    mlp_gradient,
    output_gradient,
)
from randori.maths.sampling import (
    NO_MASKS,
)
from randori.nets.actor_critic import ActorCritic, Tower
from randori.nets.distributions import ActionDistribution
from randori.nets.fused import atomics, recurrent
from randori.nets.fused.adam import StepConfig
from randori.nets.fused.halves import (
    on_two_threads,
)
from randori.nets.fused.matmul import aligned
from randori.nets.mlp import gradient_of
from randori.nets.network import Network
from randori.nets.optimisers import Adam

_MIN_WORK_FOR_A_THREAD = 3_000_000  # Rows times weights. Below this, waking one costs more.
_NO_REFERENCE = np.zeros((0, 0), np.float32)
_MIN_WORK_TO_HALVE = 500_000  # Rows times weights.


def fused_epochs(
    network: ActorCritic,
    optimiser: Adam,
    batch: Batch,
    loss_weights: Sequence[float],
    step_config: StepConfig,
    size: int,
    seeds: Array,
    max_kl: float | None,
) -> tuple[Array, Array]:
    """Make a pass over `batch` for each of `seeds`, in minibatches of about `size` rows.

    Returns the terms [minibatch, term] and the gradients' norms [step]. A minibatch after the first
    whose KL is over `max_kl` is the last, and takes no step.
    """
    weights, gradient, first, second = optimiser.arrays
    mlps = [tower.mlp for tower in network.towers]
    parameters = [*(mlp.weights for mlp in mlps), network.head.log_stds]
    edges = minibatch_edges(len(batch), math.ceil(len(batch) / size))
    halved = edges[1] * len(weights) >= _MIN_WORK_TO_HALVE
    middles = (edges[:-1] + edges[1:] + 1) // 2 if halved else edges[1:]
    starts = [each.storage_offset() for each in parameters]
    ends = [each.storage_offset() + each.numel() for each in parameters]
    shared = SharedArrays(
        weights=weights,
        gradient=gradient,
        second_gradient=aligned(len(gradient)),
        sizes=np.array([mlp.sizes for mlp in mlps]),
        offsets=np.array(list(zip(starts, ends, strict=True))),
        activation=mlps[0].kernel_arguments()[2],
        edges=network.head.edges,
        action_bounds=network.head.bounds,
        features=np.ascontiguousarray(batch.inputs.features),
        arrays=_batch_arrays(batch),
        coefficients=tuple(map(float, loss_weights)),
        order=np.empty(len(batch), np.int64),
        bounds=np.stack([edges[:-1], middles, edges[1:]], axis=1),
        sums=np.zeros((2, 2 * TERMS + 8)),  # Wide, so that the halves have no cache line in common.
        counters=atomics.counters(3),
    )
    limit = math.inf if max_kl is None else float(max_kl)
    total = len(seeds) * len(middles)
    terms, norms = np.empty((total, TERMS)), np.empty(total)
    adam = first, second, optimiser.steps, step_config

    def run_thread(is_leader: bool) -> tuple[int, int]:
        return run_epochs(shared, *adam, seeds, limit, is_leader, terms, norms)

    minibatches, steps = on_two_threads(run_thread, shared.counters, halved)
    optimiser.zero_gradient()
    optimiser.count(norms[:steps])
    return terms[:minibatches], norms[:steps]


def _batch_arrays(batch: Batch) -> BatchArrays:
    """The arrays of `batch`, as the kernels take them."""
    masks = NO_MASKS if batch.masks is None else batch.masks
    columns = (a[:, None] for a in (batch.log_probs, batch.advantages, batch.targets))
    references = batch.teacher_params, batch.magnet_params
    params = (_NO_REFERENCE if each is None else each for each in references)
    return BatchArrays._make(map(np.ascontiguousarray, (masks, batch.samples, *columns, *params)))


def can_fuse_loss(network: Network) -> bool:
    """Whether it suits `fused_loss_backward`. Kernels have no float16."""
    return network.device.type == "cpu" and network.head.log_stds.dtype != torch.float16


def fused_loss_backward(network: Network, batch: Batch, loss_weights: Sequence[float]) -> Tensor:
    """`ppo_backward` for any network on the CPU. Only the network itself runs in PyTorch."""
    policy, values, _ = network(batch.inputs)
    outputs = torch.cat([policy, values[:, None]], dim=1)
    known = np.ascontiguousarray(outputs.numpy(force=True), np.float32)
    grads, sums = np.empty_like(known), np.zeros(TERMS)
    head, row_weight = network.head, 1 / len(batch)
    constants = (True, True), _head_arrays(head), head.bounds, _batch_arrays(batch)
    output_gradient(*constants, 0, tuple(map(float, loss_weights)), row_weight, known, grads, sums)
    if outputs.requires_grad:  # A user's module may be frozen.
        outputs.backward(torch.from_numpy(grads))
    return torch.from_numpy(sums * row_weight)


def _head_arrays(head: ActionDistribution) -> tuple[Array, Array, Array]:
    return head.edges, head.log_stds.detach().numpy(), gradient_of(head.log_stds)


class FusedGradient:
    """The compiled counterpart of `ppo_backward`, for one network.

    It holds views of the weights and their gradients, so make it after the optimiser. With a large
    minibatch, a separate critic runs on a second thread. It shares no sum with the policy, so the
    result is the same to the last bit.
    """

    def __init__(self, network: ActorCritic) -> None:
        self._towers = [
            _FusedTower(tower, network.head, tower is network.policy, tower is network.towers[-1])
            for tower in network.towers
        ]
        critic = [] if network.critic is None else network.critic.parameters()
        self._critic_weights = sum(parameter.numel() for parameter in critic)

    def __call__(self, batch: Batch, loss_weights: Sequence[float]) -> torch.Tensor:
        """Add the loss's gradient to the network's own, and return the fields of `LossInfo`."""
        coefficients = tuple(map(float, loss_weights))
        if len(batch) * self._critic_weights >= _MIN_WORK_FOR_A_THREAD:
            parts = parallel_map(lambda tower: tower(batch, coefficients), self._towers)
        else:
            parts = [tower(batch, coefficients) for tower in self._towers]
        return torch.from_numpy(sum(parts[1:], parts[0]))


class _FusedTower:
    """The policy's or the critic's part of a network, or both if they share their layers."""

    def __init__(
        self, tower: Tower, head: ActionDistribution, has_policy: bool, has_value: bool
    ) -> None:
        self._core, self._span = tower.core, tower.span
        self._core_gradients = [
            gradient_of(p) for p in (tower.core.parameters() if tower.core else ())
        ]
        self._constant: tuple[Any, Any, Any, Any] = (
            (*tower.mlp.kernel_arguments(), gradient_of(tower.mlp.weights)),
            (has_policy, has_value),
            _head_arrays(head),
            head.bounds,
        )

    def __call__(self, batch: Batch, coefficients: Coefficients) -> Array:
        """Add to this tower's gradient, and return its part of the terms."""
        sums = np.zeros(TERMS)
        row_weight = 1 / len(batch)
        arrays = _batch_arrays(batch)
        inputs, features = batch.inputs, batch.inputs.features
        if self._core is None:
            mlp_gradient(
                *self._constant, features, features[:0], arrays, coefficients, row_weight, sums
            )
            return sums * row_weight
        # The MLP reads the features beside the recurrent core's output, and passes gradients back.
        forward_pass = self._core.run_kernel(features, inputs.memory[:, self._span], inputs.times)
        both = np.concatenate([features, forward_pass[-1].after[:, : self._core.size]], axis=1)
        grads = np.empty_like(both)
        mlp_gradient(*self._constant, both, grads, arrays, coefficients, row_weight, sums)
        recurrent.backward(*forward_pass, grads, *self._core_gradients, features[:0])  # type: ignore[call-arg]
        return sums * row_weight
