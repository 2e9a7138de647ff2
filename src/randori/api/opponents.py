"""A run's opponent. An agent is copied into the run, so that nothing can change it later."""

from dataclasses import replace

from randori.api.players import GREEDY, Candidate, PlayerLike, find_player, of_agent
from randori.base.errors import UsageError
from randori.players.squad import agent_from
from randori.storage import checkpoints
from randori.storage.run import Run, RunRecord


def choose(given: PlayerLike | None, record: RunRecord) -> Candidate | None:
    """The opponent that the user gave, which is also entered in `record`. "none" is no one."""
    record.opponent = record.opponent_copy = None
    if given is None or given == "none":
        return None
    found = find_player(given, record.trust_code)
    if found.is_human:
        raise UsageError("A person cannot play in training. Use `randori play`.")
    record.opponent = found.lasting_name
    return found


def keep(opponent: Candidate | None, run: Run, record: RunRecord) -> None:
    """Copy an opponent that is an agent into `run`, unless it came from there."""
    if opponent is not None and opponent.agent is not None and record.opponent_copy is None:
        number = 1 + max((int(each.name) for each in run.opponents.newest_first()), default=0)
        run.opponents.write(number, {"agent": opponent.agent.state()}, None)
        record.opponent_copy = number
        run.write_record(record)


def recall(run: Run, record: RunRecord) -> Candidate | None:
    """The opponent that `record` names."""
    if (name := record.opponent) is None:
        return None
    try:
        if record.opponent_copy is None:
            return find_player(name, record.trust_code)
        saved = checkpoints.read(run.opponents.place_of(record.opponent_copy), ["agent"])
    except UsageError as error:
        raise UsageError(f"The run's opponent is missing; give --opponent again. {error}") from None
    found = of_agent(name, agent_from(saved.parts["agent"], trust_code=True), name)
    return replace(found, greedy=name.startswith(GREEDY))
