"""The conversion of Stable-Baselines3's policies into agents that compute the same functions."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import nn

from randori.agents.network_config import NetworkConfig
from randori.agents.policy_agent import PolicyAgent
from randori.agents.q_agent import DuellingAgent, DuellingConfig
from randori.agents.soft_agent import SoftAgent
from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.envs import spaces
from randori.envs.env import SeatGroup
from randori.importing.sb3_files import SavedModel, SavedNormaliser, Statistics
from randori.maths.statistics import Moments
from randori.nets.mlp import MLP
from randori.nets.soft_actor_critic import MIN_LOG_STD

AgentType = TypeVar("AgentType", bound=PolicyAgent)

_ACTIVATIONS = "tanh", "relu", "elu", "gelu", "silu"
_EXTRACTORS = "flattenextractor", "combinedextractor", "naturecnn"
_CLIP = 10  # Of standardised observations, here and by default in `VecNormalize`.
_MIN_COUNT = 10_000  # Of the statistics, so that more training moves them slowly.


class _Layer(NamedTuple):
    matrix: Array  # [input, output]
    bias: Array


def convert(
    model: SavedModel, normaliser: SavedNormaliser | None, group: SeatGroup
) -> tuple[str, PolicyAgent]:
    """The algorithm that can train the model further, and its agent for `group`."""
    converter = _Converter(model, normaliser, replace(group, masked=False))
    module = str(_attributes(model.data, "policy_class").get("__module__"))
    kinds = {
        "stable_baselines3.common.policies": ("ppo", converter.actor_critic),
        "stable_baselines3.dqn.policies": ("dqn", converter.q_network),
        "stable_baselines3.sac.policies": ("sac", converter.soft_actor_critic),
        "stable_baselines3.td3.policies": ("sac", converter.deterministic_actor),
    }
    if module not in kinds:
        raise _refusal(f"its policy is from {brief(module)}, and not of PPO, A2C, DQN, SAC or TD3")
    converter.require_usual()
    algorithm, build = kinds[module]
    return algorithm, build()


class _Converter:
    def __init__(
        self, model: SavedModel, normaliser: SavedNormaliser | None, group: SeatGroup
    ) -> None:
        self._data, self._weights, self._normaliser, self._group = (
            model.data,
            model.weights,
            normaliser,
            group,
        )
        self._options = _attributes(model.data, "policy_kwargs")
        self._statistics = {} if normaliser is None else normaliser.observations
        self._reward_scale = 1.0 if normaliser is None else normaliser.reward_scale

    def require_usual(self) -> None:
        """Refuse what this class would get wrong."""
        data, options = self._data, self._options
        if data.get("use_sde") or options.get("use_sde"):
            raise _refusal("it explores with gSDE (`use_sde`)")
        extractor = _class_name(options.get("features_extractor_class", "FlattenExtractor"))
        if extractor.lower() not in _EXTRACTORS:
            raise _refusal(f"it has the features extractor {brief(extractor)}")
        if not options.get("normalize_images", True):
            raise _refusal("it has `normalize_images` off")
        if self._statistics and self._normaliser and self._normaliser.clip != _CLIP:
            raise _refusal(
                f"its VecNormalize has a `clip_obs` of {self._normaliser.clip:g}, and not 10"
            )

    def actor_critic(self) -> PolicyAgent:
        shared = self._layers("mlp_extractor.shared_net")  # In version 1.
        policy = [*shared, *self._layers("mlp_extractor.policy_net"), *self._layers("action_net")]
        critic = [*shared, *self._layers("mlp_extractor.value_net"), *self._layers("value_net")]
        extractor = (
            "pi_features_extractor"
            if self._layers("pi_features_extractor")
            else "features_extractor"
        )
        agent = self._agent(PolicyAgent, policy, "tanh", extractor)
        network: Any = agent.network
        self._require_outputs(policy, agent.head.size)
        if ("log_std" in self._weights) == bool(agent.head.logits):
            raise self._misfit("actions")
        if not agent.head.logits:  # Their means are in the environment's units.
            decoder = agent.actions.decoders[0]
            centre, reach = decoder.centre.ravel(), np.maximum(decoder.reach.ravel(), 1e-30)
            policy[-1] = _Layer(policy[-1].matrix / reach, (policy[-1].bias - centre) / reach)
            _assign(agent.head.log_stds, self._weights["log_std"] - np.log(reach))
        self._load(agent, network.policy.mlp, policy)
        is_same_encoder = self._options.get("share_features_extractor", True) or not network.encoder
        if _widths(critic) == _widths(policy) and is_same_encoder:
            self._load(agent, network.critic.mlp, self._in_own_unit(agent, critic))
        return agent

    def q_network(self) -> PolicyAgent:
        layers = self._layers("q_net.q_net")
        agent = self._agent(DuellingAgent, layers, "relu", "q_net.features_extractor")
        self._require_outputs(layers, agent.head.logits)
        *hidden, last = self._in_own_unit(agent, layers)
        # The Q-values serve as advantages, and their mean as the baseline.
        duelling = (
            np.concatenate([x, *[x.mean(axis=-1, keepdims=True)] * 2], axis=-1) for x in last
        )
        self._load(agent, agent.network.tower.mlp, [*hidden, _Layer(*duelling)])
        return agent

    def soft_actor_critic(self) -> PolicyAgent:
        heads = zip(*self._layers("actor.mu"), *self._layers("actor.log_std"), strict=True)
        last = _Layer(*(np.concatenate(pair, axis=-1) for pair in heads))
        return self._soft_agent([*self._layers("actor.latent_pi"), last])

    def deterministic_actor(self) -> PolicyAgent:
        *hidden, (matrix, bias) = self._layers("actor.mu")
        last = _Layer(np.hstack([matrix, 0 * matrix]), np.append(bias, 0 * bias + MIN_LOG_STD))
        return self._soft_agent([*hidden, last])

    def _soft_agent(self, policy: list[_Layer]) -> SoftAgent:
        agent = self._agent(SoftAgent, policy, "relu", "actor.features_extractor")
        self._require_outputs(policy, agent.head.size)
        if (agent.head.limits != 1).any():
            raise self._misfit("actions")
        self._load(agent, agent.network.policy, policy)
        first = self._layers("critic.qf0")
        critics = first, self._layers("critic.qf1") or first
        if _widths(first) == _widths(policy) and agent.network.encoder is None:
            for mlp, layers in zip(agent.network.critics, critics, strict=True):
                self._load(agent, mlp, self._in_own_unit(agent, layers, first))
        return agent

    def _layers(self, prefix: str) -> list[_Layer]:
        """The layers whose names begin with `prefix`, in order."""
        pattern = rf"{re.escape(prefix)}(\.[\w.]+)?\.weight"
        names = [
            name.removesuffix("weight") for name in self._weights if re.fullmatch(pattern, name)
        ]
        return [_Layer(self._weights[f"{n}weight"].T, self._weights[f"{n}bias"]) for n in names]

    def _agent(
        self, cls: type[AgentType], layers: list[_Layer], activation: str, extractor: str
    ) -> AgentType:
        """An agent with the hidden sizes of `layers`, and the model's statistics and encoder."""
        activation = _class_name(self._options.get("activation_fn", activation))
        if activation.lower() not in _ACTIVATIONS:
            raise _refusal(f"it has the activation {brief(activation)}")
        self._require_same_bounds()
        config = DuellingConfig if cls is DuellingAgent else NetworkConfig
        shape = _widths(layers), activation.lower(), cls is DuellingAgent, bool(self._statistics)
        agent = cls(self._group, config(*shape, memory_size=64))
        agent.network.initialise(np.random.default_rng(0))
        agent.observations.restore(self._observation_state(agent))
        self._load_encoder(agent, self._layers(extractor))
        return agent

    def _observation_state(self, agent: PolicyAgent) -> dict[str, Any]:
        codec, statistics = agent.observations, dict(self._statistics)
        found: list[Statistics] = []
        for leaf in (codec.form.leaves[i] for i in codec.boxes if self._statistics):
            own = statistics.pop(str(leaf.path[0]) if leaf.path else None, None)
            if own is None:
                raise _refusal(
                    f"its VecNormalize leaves out observation{leaf.place} (`norm_obs_keys`)"
                )
            if own.mean.size != leaf.size:
                raise UsageError("That normaliser is for other observations. Give the model's own.")
            found.append(own)
        if statistics:
            raise _refusal("its VecNormalize standardises an image, or is for other observations")
        mean, variance = (np.concatenate([np.zeros(0), *(e[i] for e in found)]) for i in (1, 2))
        count = max([_MIN_COUNT, *(round(each.samples) for each in found)])
        return {"count": count, "mean": mean, "variance": variance, "noise": 0 * mean}

    def _load_encoder(self, agent: PolicyAgent, layers: list[_Layer]) -> None:
        encoder = getattr(agent.network, "encoder", None)
        modules = encoder.modules() if encoder else ()
        own = [each for each in modules if isinstance(each, nn.Conv2d | nn.Linear)]
        if [each.weight.shape for each in own] != [each.matrix.T.shape for each in layers]:
            if own and not layers and self._saw_images():
                raise _refusal("it flattens an image, as `MlpPolicy` does")
            if not (layers and own):
                raise self._misfit("observations")
            raise _refusal(
                "its convolutions are not NatureCNN's with 512 features, on this environment's "
                "one image of 36 to 112 pixels a side. Give ENV with its wrappers and frame stack"
            )
        for module, (matrix, bias) in zip(own, layers, strict=True):
            weight = matrix.T
            if isinstance(module, nn.Linear):  # Here the feature maps are flattened channels last.
                by_channel = weight.reshape(len(weight), len(layers[-2].bias), -1)
                weight = by_channel.swapaxes(1, 2).reshape(weight.shape)
            _assign(module.weight, weight)
            _assign(module.bias, bias)

    def _saw_images(self) -> bool:
        saved = _attributes(self._data, "observation_space")
        return saved.get("dtype") == "uint8" and len(saved.get("_shape") or ()) == 3

    def _load(self, agent: PolicyAgent, mlp: MLP, layers: Sequence[_Layer]) -> None:
        """Give `mlp` these `layers`, whose inputs follow the order of the observation's parts."""
        if len(layers[0].matrix) != mlp.sizes[0]:
            raise self._misfit("observations")
        order = np.arange(mlp.sizes[0])
        codec = agent.observations
        if not codec.images:
            theirs = self._order_of(codec.form.leaves)
            edges = np.cumsum([0, *map(codec.width_of, theirs)])
            spans = {i: range(edges[place], edges[place + 1]) for place, i in enumerate(theirs)}
            order[: edges[-1]] = [n for i in codec.boxes + codec.discrete for n in spans[i]]
        elif len(codec.form.leaves) > 1:
            raise _refusal("it has an image among other observations")
        ordered = [layers[0]._replace(matrix=layers[0].matrix[order]), *layers[1:]]
        for (matrix, bias), layer in zip(mlp.layers(mlp.weights.detach()), ordered, strict=True):
            _assign(matrix, layer.matrix)
            _assign(bias, layer.bias)

    def _order_of(self, leaves: Sequence[spaces.Leaf]) -> list[int]:
        """The indices of an observation's `leaves`, in the order in which the model joins them.

        That is the order of its own `Dict`, which it shows as text. Randori sorts the keys.
        """
        if len(leaves) == 1:
            return [0]
        text = str(_attributes(self._data, "observation_space").get("spaces", ""))
        places = []
        for leaf in leaves:
            key = re.escape(repr(leaf.path[0]))
            if (found := re.search(rf"{key}[:,] ", text)) is None:
                raise self._misfit("observations")
            places.append(found.start())
        return sorted(range(len(leaves)), key=places.__getitem__)

    def _in_own_unit(
        self, agent: PolicyAgent, layers: list[_Layer], like: list[_Layer] | None = None
    ) -> list[_Layer]:
        """A critic's `layers` with outputs of about 1, whose unit it sets in `agent.returns`."""
        last = (like or layers)[-1]
        size = max(float(np.abs(last.matrix).sum(axis=0).max() + np.abs(last.bias).max()) / 2, 1)
        unit = 2.0 ** round(np.log2(size))  # A power of 2 changes no digit.
        agent.returns = Moments(
            _MIN_COUNT, np.zeros(1), np.array([(unit * self._reward_scale) ** 2])
        )
        return [*layers[:-1], _Layer(*(each / unit for each in layers[-1]))]

    def _require_outputs(self, layers: list[_Layer], count: int) -> None:
        if len(layers[-1].bias) != count:
            raise self._misfit("actions")

    def _require_same_bounds(self) -> None:
        """Refuse other action bounds than those that the model shows as text, if it does."""
        saved, space = _attributes(self._data, "action_space"), self._group.action_space
        if self._group.actions.nested or isinstance(space, MultiBinary):
            raise _refusal(f"it would act in {spaces.show(space)}")
        for name in ("low", "high") if isinstance(space, Box) else ():
            numbers = re.findall(r"-?(?:inf|[\d.]+(?:e[-+]?\d+)?)", str(saved.get(name, "")))
            own = getattr(space, name).ravel()
            is_whole = len(numbers) == len(own) and "..." not in numbers
            if is_whole and not np.allclose(np.array(numbers, float), own, rtol=1e-4, atol=1e-6):
                raise self._misfit("actions")

    def _misfit(self, role: str) -> UsageError:
        space = self._group.action_space if role == "actions" else self._group.observation_space
        return UsageError(
            f"The model does not fit this environment's {role}, {spaces.show(space)}. Give the one "
            "that it trained on as --env, with any wrappers."
        )


def _attributes(data: dict[str, Any], name: str) -> dict[str, Any]:
    found = data.get(name)
    return found if isinstance(found, dict) else {}


def _class_name(text: object) -> str:
    """The last name in text such as <class 'torch.nn.modules.activation.ReLU'>."""
    return str(text).strip("<>'").rpartition(".")[2]


def _widths(layers: Sequence[_Layer]) -> tuple[int, ...]:
    return tuple(len(layer.bias) for layer in layers[:-1])


def _assign(parameter: Any, values: Array) -> None:
    with torch.no_grad():
        parameter.copy_(torch.from_numpy(np.ascontiguousarray(values)))


def _refusal(reason: str) -> UsageError:
    return UsageError(
        f"Randori cannot reproduce this model: {reason}. Distil it instead: give a function that "
        "calls its predict() to `randori train bc`, as --set teacher=FILE.py:NAME."
    )
