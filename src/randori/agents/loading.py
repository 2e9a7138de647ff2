"""The registry of agent kinds, through which a saved agent is loaded without its algorithm."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from randori.agents import search_agent
from randori.agents.agent import Agent
from randori.agents.custom_agent import CustomAgent, load_custom_agent
from randori.agents.levels import AgentAtLevel
from randori.agents.mixture import Mixture
from randori.agents.multi_policy import MultiPolicyAgent, policies_in
from randori.agents.options import PlayerOptions
from randori.agents.policy_agent import PolicyAgent
from randori.agents.q_agent import DuellingAgent, QAgent
from randori.agents.soft_agent import SoftAgent
from randori.base.errors import UsageError
from randori.base.types import State

Loaded = TypeVar("Loaded", bound=Agent)
Loader = Callable[[State, bool], Loaded]  # From a saved agent and `trust_code`.


def agent_from(state: State, trust_code: bool = False) -> Agent:
    """The agent that gave `state`. Any code that it names is run only with `trust_code`."""
    return _load(_KINDS, state, trust_code)


def policy_from(state: State, trust_code: bool) -> PolicyAgent:
    """The agent for one of the saved policies that `policies_in` gives."""
    return _load(_POLICY_KINDS, state, trust_code)


def _load(kinds: Mapping[str, Loader[Loaded]], state: State, trust_code: bool) -> Loaded:
    if state["kind"] not in kinds:
        raise UsageError(
            f"This version of Randori has no agent of kind {state['kind']!r}. Upgrade it."
        )
    return kinds[state["kind"]](state, trust_code)


def _load_multi_policy(state: State, trust_code: bool) -> MultiPolicyAgent:
    return MultiPolicyAgent([policy_from(policy, trust_code) for policy in policies_in(state)])


def _load_mixture(state: State, trust_code: bool) -> Mixture:
    members = [agent_from(member, trust_code) for member in state["members"]]
    return Mixture(members, state["shares"], state["greedy"])


def _load_at_level(state: State, trust_code: bool) -> AgentAtLevel:
    return AgentAtLevel(agent_from(state["agent"], trust_code), PlayerOptions(**state["options"]))


# The kinds that can be one policy of a `MultiPolicyAgent`, or be held by an inference server.
_POLICY_KINDS: dict[str, Loader[PolicyAgent]] = {
    PolicyAgent.kind: PolicyAgent.from_state,
    QAgent.kind: QAgent.from_state,
    DuellingAgent.kind: DuellingAgent.from_state,
    SoftAgent.kind: SoftAgent.from_state,
}
_KINDS: dict[str, Loader[Agent]] = {
    **_POLICY_KINDS,
    MultiPolicyAgent.kind: _load_multi_policy,
    Mixture.kind: _load_mixture,
    AgentAtLevel.kind: _load_at_level,
    search_agent.KIND: search_agent.SearchAgent.from_state,
    CustomAgent.kind: load_custom_agent,
}
