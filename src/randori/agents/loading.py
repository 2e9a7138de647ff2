"""Makes a saved agent again, whatever its kind."""

from randori.agents import mixture, search_agent
from randori.agents.agent import Agent
from randori.agents.multi_policy import MultiPolicyAgent, policies_in
from randori.agents.policy_agent import PolicyAgent
from randori.agents.q_agent import QAgent
from randori.base.errors import UsageError
from randori.base.types import State

_POLICIES = {each.kind: each for each in (PolicyAgent, QAgent)}


def policy_from(state: State, trust_code: bool) -> PolicyAgent:
    """One of the saved policies that `policies_in` gives."""
    if state["kind"] not in _POLICIES:
        raise UsageError(f"This Randori has no agent of kind {state['kind']!r}. Upgrade it.")
    return _POLICIES[state["kind"]].from_state(state, trust_code)


def agent_from(state: State, trust_code: bool = False) -> Agent:
    """The agent that gave `state`. Any code that it names is run only with `trust_code`."""
    if state["kind"] == search_agent.KIND:
        return search_agent.SearchAgent.from_state(state, trust_code)
    if state["kind"] == mixture.KIND:
        members = [agent_from(each, trust_code) for each in state["members"]]
        return mixture.Mixture(members, state["shares"], state["greedy"])
    policies = [policy_from(each, trust_code) for each in policies_in(state)]
    return policies[0] if len(policies) == 1 else MultiPolicyAgent(policies)
