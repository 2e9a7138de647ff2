"""Makes a saved agent again, whatever its kind."""

from randori.base.errors import UsageError
from randori.base.types import State
from randori.players import mixture, planner
from randori.players.agent import Agent
from randori.players.policy_agent import PolicyAgent
from randori.players.squad import Squad, policies_in
from randori.players.value_agent import ValueAgent

_POLICIES = {each.kind: each for each in (PolicyAgent, ValueAgent)}


def policy_from(state: State, trust_code: bool) -> PolicyAgent:
    """One of the saved policies that `policies_in` gives."""
    if state["kind"] not in _POLICIES:
        raise UsageError(f"This Randori has no agent of kind {state['kind']!r}. Upgrade it.")
    return _POLICIES[state["kind"]].from_state(state, trust_code)


def agent_from(state: State, trust_code: bool = False) -> Agent:
    """The agent that gave `state`. Any code that it names is run only with `trust_code`."""
    if state["kind"] == planner.KIND:
        return planner.Planner.from_state(state, trust_code)
    if state["kind"] == mixture.KIND:
        members = [agent_from(each, trust_code) for each in state["members"]]
        return mixture.Mixture(members, state["shares"], state["greedy"])
    policies = [policy_from(each, trust_code) for each in policies_in(state)]
    return policies[0] if len(policies) == 1 else Squad(policies)
