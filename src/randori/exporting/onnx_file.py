"""The export of an agent as an ONNX file that describes its own inputs and outputs.

A file holds one graph, and runtimes want all of a graph's inputs. So MuZero's dynamics, which a
program that only acts has no inputs for, are a second file.
"""

import contextlib
import io
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium.spaces import Discrete

from randori.agents import levels
from randori.agents.agent import Agent
from randori.agents.learned_model import MIN_REACH_PROB
from randori.agents.levels import AgentAtLevel
from randori.agents.loading import agent_from
from randori.agents.mixture import Mixture
from randori.agents.multi_policy import policies_of
from randori.agents.policy_agent import PolicyAgent
from randori.agents.search_agent import SearchAgent
from randori.base.errors import UsageError, brief, needs_extra
from randori.base.paths import user_path
from randori.base.types import State
from randori.base.version import __version__
from randori.envs.reward_components import own_weight
from randori.exporting.dynamics import DynamicsModule
from randori.exporting.graph import ExportModule, MixtureModule, TensorSpec
from randori.learning.factory import allow_fusing
from randori.registry.players import load
from randori.storage.outputs import Output, head

_Module: TypeAlias = ExportModule | MixtureModule | DynamicsModule

_OPSET = 18
_ABOUT = "Each input and output has a first axis for the batch."
_BARE = "This is the agent's network. Without a search over it, it is weaker than the agent."
_DYNAMICS = "This is one move in the agent's learned model of the game."
_SCRIPT = "randori-search.mjs"
_EXAMPLE_ROWS = 3  # With one, the tracer would take the batch to be fixed.


def export(
    player: Agent | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    seat: int | None = None,
    js: bool = False,
    trust_code: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write `player` to the ONNX file at `path`, and return what the file says of itself.

    An agent that has several policies gives the one for `seat`. MuZero's dynamics go beside it, as
    does a search in JavaScript with `js`, and `files` lists them all. A file that is no earlier
    export is replaced only with `overwrite`.
    """
    file = user_path(path)
    if file.suffix.lower() != ".onnx" or file.is_dir():
        raise UsageError(f"Give the name of a file that ends in .onnx, not {brief(str(file))}.")
    if not file.parent.is_dir():
        raise UsageError(f"The folder {file.parent} does not exist. Make it first.")
    output = Output(file, overwrite, _is_export)
    with needs_extra("onnx", "Exporting"):
        import onnxscript  # noqa: F401
    if isinstance(player, Agent):
        whole_agent = agent_from(
            player.state(), trust_code=True
        )  # Tracing changes its modules' flags.
    else:
        whole_agent = load(player, trust_code=trust_code)
    members = whole_agent.members if isinstance(whole_agent, Mixture) else [whole_agent]
    if isinstance(members[0], AgentAtLevel):
        raise UsageError(
            "A file holds the whole agent, so leave out `strength`, `temperature` and `greedy`. "
            "The JavaScript search takes them for each move."
        )
    agent, *_ = policies = [_policy_for_seat(each, seat) for each in members]
    module = _module_for(whole_agent, list(map(ExportModule, policies)))
    is_bare_policy = isinstance(agent, SearchAgent)
    names = [spec.name for spec in module.inputs + module.outputs]
    if len(names) > len(set(names)):
        raise UsageError("Two parts of a space have one name, once keys are joined by dots.")
    metadata: State = {
        "description": f"{_BARE} {_ABOUT}" if is_bare_policy else _ABOUT,
        "bare_policy": is_bare_policy,
        "search": _search_settings(agent) if len(policies) == 1 else None,
    }
    contents: list[tuple[Output, bytes]] = []  # Nothing is written until all can be.
    if isinstance(agent, SearchAgent) and agent.design.dynamics and len(policies) == 1:
        beside = Output(file.with_suffix(".dynamics.onnx"), overwrite, _is_export)
        about = {"description": f"{_DYNAMICS} {_ABOUT}"}
        contents.append((beside, _onnx_bytes(DynamicsModule(agent.model), agent, about)))
        if metadata["search"] is not None:
            metadata["search"]["dynamics"] = beside.path.name
    if js:
        plain_inputs = {spec.name for spec in module.inputs} <= {"observation", "mask", "seat"}
        if metadata["search"] is None or not plain_inputs:
            raise UsageError(
                "The JavaScript search needs one agent with Discrete actions, an observation that "
                "is not nested, and no memory. Leave --js out, and run the file by itself."
            )
        script = Path(__file__).with_name("search.mjs").read_bytes()
        is_unedited = lambda found: found.read_bytes() == script  # noqa: E731
        contents.append((Output(file.with_name(_SCRIPT), overwrite, is_unedited), script))
    metadata["files"] = [file.name, *(each.path.name for each, _ in contents)]
    contents.append((output, _onnx_bytes(module, agent, metadata)))
    for each, content in contents:
        each.write(content)
    return metadata


def _onnx_bytes(module: _Module, agent: Agent, metadata: State) -> bytes:
    """The file for `module`, which ends with `metadata`. Its inputs and outputs are added there."""
    metadata["inputs"] = list(map(_describe, module.inputs))
    metadata["outputs"] = list(map(_describe, module.outputs))
    model = _trace(module, agent.design.code)
    model.producer_name, model.producer_version = "randori", __version__
    model.doc_string = metadata["description"]
    model.metadata_props.add(key="randori", value=json.dumps(metadata))
    values = [*model.graph.input, *model.graph.output]
    for value, spec in zip(values, module.inputs + module.outputs, strict=True):
        value.doc_string = spec.description
    # The tracer's notes name files on this machine.
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *values):
        part.ClearField("metadata_props")
    return bytes(model.SerializeToString())


def _search_settings(agent: PolicyAgent | SearchAgent) -> State | None:
    """All that another program needs to choose as the agent does, if its actions are Discrete."""
    space = agent.group.action_space
    if not isinstance(space, Discrete) or space.start:
        return None
    settings = {
        "actions": int(space.n),
        "simulations": 0,
        "samples": agent.with_simulations(0).samples_actions,
        "temperature_scale": levels.TEMPERATURE_SCALE,
        "temperature_power": levels.TEMPERATURE_POWER,
        "max_preference_gap": levels.MAX_PREFERENCE_GAP,
    }
    if not isinstance(agent, SearchAgent):
        return settings
    config = agent.search_config
    return settings | {
        "rule": config.search,
        "simulations": config.simulations,
        "gamma": config.gamma,
        "prior_weight": config.prior_weight,
        "considered": config.considered,
        "q_weight": config.q_weight,
        "reward_weight": own_weight(config.reward_weights),
        "min_q_range": agent.min_q_range,
        "min_reach": MIN_REACH_PROB,
        "chance_codes": agent.design.chance_codes,
    }


def _is_export(path: Path) -> bool:
    """Whether Randori wrote `path`. A model's second field is the name of its producer."""
    return re.match(rb"\x08.\x12\x07randori", head(path), re.DOTALL) is not None


def _module_for(agent: Agent, members: list[ExportModule]) -> ExportModule | MixtureModule:
    first, *others = members
    if not (isinstance(agent, Mixture) and others):
        return first
    if any((each.inputs, each.outputs) != (first.inputs, first.outputs) for each in others):
        raise UsageError(
            "The members of this mixture have different inputs or outputs. Export each by itself, "
            "as in RUN#main-3."
        )
    return MixtureModule(members, agent.shares)


def _policy_for_seat(agent: Agent, seat: int | None) -> PolicyAgent | SearchAgent:
    policies: list[PolicyAgent | SearchAgent]
    policies = [agent] if isinstance(agent, SearchAgent) else list(policies_of(agent))
    if not policies:
        raise UsageError(
            "Only Randori's own networks can be exported, and this agent is of your own kind."
        )
    seats = sorted(each for policy in policies for each in policy.group.seats)
    if seat is None and len(policies) > 1:
        raise UsageError(
            f"This agent has {len(policies)} policies. Give a --seat from {brief(seats)}."
        )
    if seat is not None and seat not in seats:
        raise UsageError(f"The agent plays seats {brief(seats)}, not {brief(seat)}.")
    return next(each for each in policies if seat is None or seat in each.group.seats)


def _trace(module: _Module, code: str | None) -> Any:
    allow_fusing(module.eval().requires_grad_(False), False)
    examples = [
        torch.from_numpy(np.ones((_EXAMPLE_ROWS, *spec.shape), spec.type)) for spec in module.inputs
    ]
    batch = torch.export.Dim("batch")
    try:
        with _quietly():
            traced = torch.export.export(
                module,
                tuple(examples),
                dynamic_shapes={"tensors": tuple({0: batch} for _ in examples)},
                strict=False,
            )
            program = torch.onnx.export(
                traced,
                input_names=[spec.name for spec in module.inputs],
                output_names=[spec.name for spec in module.outputs],
                dynamic_shapes={"tensors": tuple({0: "batch"} for _ in examples)},
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # The tracer has many of its own.
        if code is None:
            raise
        reason = " ".join(str(error).split())[:300]
        raise UsageError(
            f"{code} cannot be traced. It must use only PyTorch's operations, not branch on "
            f"values, and write x.shape[0] for len(x). ({reason})"
        ) from None
    assert program is not None
    return program.model_proto


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A context that hides the tracer's warnings, which users can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _describe(spec: TensorSpec) -> State:
    return spec._asdict() | {"type": spec.type.name, "shape": ["batch", *spec.shape]}
