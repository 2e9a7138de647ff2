"""The export of an agent as one ONNX file that describes its own inputs and outputs."""

import contextlib
import io
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from randori.agents.agent import Agent
from randori.agents.loading import agent_from
from randori.agents.mixture import Mixture
from randori.agents.multi_policy import policies_of
from randori.agents.policy_agent import PolicyAgent
from randori.agents.search_agent import SearchAgent
from randori.base.errors import UsageError, brief, needs_extra
from randori.base.paths import user_path
from randori.base.types import State
from randori.base.version import __version__
from randori.exporting.graph import ExportModule, MixtureModule, TensorSpec
from randori.learning.factory import allow_fusing
from randori.registry.players import load
from randori.storage.outputs import Output, head

_OPSET = 18
_ABOUT = "Each input and output has a first axis for the batch."
_BARE = "This is only the agent's policy network. Without search, it is weaker than the agent."
_EXAMPLE_ROWS = 3  # With one, the tracer would take the batch to be fixed.


def export(
    player: Agent | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    seat: int | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write `player` to the ONNX file at `path`, and return what the file says of itself.

    An agent that has several policies gives the one for `seat`. A file that is no earlier export
    is replaced only with `overwrite`.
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
    agent, *_ = policies = [_policy_for_seat(each, seat) for each in members]
    module = _module_for(whole_agent, list(map(ExportModule, policies)))
    is_bare_policy = isinstance(agent, SearchAgent)
    names = [spec.name for spec in module.inputs + module.outputs]
    if len(names) > len(set(names)):
        raise UsageError("Two parts of a space have one name, once keys are joined by dots.")
    metadata = {
        "description": f"{_BARE} {_ABOUT}" if is_bare_policy else _ABOUT,
        "bare_policy": is_bare_policy,
        "inputs": list(map(_describe, module.inputs)),
        "outputs": list(map(_describe, module.outputs)),
    }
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
    output.write(model.SerializeToString())
    return metadata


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


def _trace(module: ExportModule | MixtureModule, code: str | None) -> Any:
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
