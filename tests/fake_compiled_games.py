"""Compiled games for tests. Each kind costs seconds of compiling, so there are few."""

from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.kernel_state import kernel_state
from randori.envs.compiled_games.position import CompiledPosition
from randori.search.minimax import minimax


def start_of(kind, **arguments):
    return CompiledPosition.start(Definition(kind(**arguments)), 0)


def run_compiled(search, position, size, *arguments):
    """`mcts` with `size` rollouts, or `minimax` to that depth."""
    root, _records = kernel_state(position.records, size, search is minimax)
    return search(root, size, *arguments)
