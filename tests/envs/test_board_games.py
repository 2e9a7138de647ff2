import numpy as np
import pyspiel
import pytest
from fake_compiled_games import start_of

from randori.envs.builtin import BUILT_IN, Connect4, RockPaperScissors, TicTacToe
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.envs.game_state import OVER
from randori.maths.rng import spawn


def any_legal(step, generator):
    return (generator.random(step.masks[0].shape) * step.masks[0]).argmax(axis=2)


def planes_of(state, shape, seat):
    """OpenSpiel draws its boards top row first, with x for the first seat."""
    marks = np.array([list(row) for row in str(state).split()])
    assert marks.shape == shape
    return np.array([marks == "xo"[seat], marks == "ox"[seat]])


@pytest.mark.parametrize(
    ("name", "theirs"), [("tictactoe", "tic_tac_toe"), ("connect4", "connect_four")]
)
@pytest.mark.slow
def test_thousands_of_games_match_openspiel_move_for_move(name, theirs):
    env = CompiledGameVector(BUILT_IN[name](), 50)
    game, generator = pyspiel.load_game(theirs), np.random.default_rng(0)
    step, states, outcomes = (
        env.reset(spawn(0, 50)),
        [game.new_initial_state() for _ in range(50)],
        [],
    )
    while len(outcomes) < 3000:
        actions = any_legal(step, generator)
        for copy, state in enumerate(states):
            seat, seen = state.current_player(), step.observations[0][copy]
            assert step.acting[copy].tolist() == [seat == 0, seat == 1]
            assert step.masks[0][copy, seat].tolist() == state.legal_actions_mask()
            assert (seen[seat] == planes_of(state, seen.shape[2:], seat)).all()
            state.apply_action(actions[copy, seat])
        step = env.step([actions])
        assert step.finished.tolist() == [state.is_terminal() for state in states]
        assert step.rewards.tolist() == [state.rewards() for state in states]
        assert (step.terminated == step.finished[:, None]).all()
        for copy in np.flatnonzero(step.finished):
            outcomes.append(step.rewards[copy, 0])
            states[copy] = game.new_initial_state()
    assert set(outcomes) == {-1, 0, 1}


def test_tictactoe_has_its_known_number_of_positions():
    seen, waiting = set(), [start_of(TicTacToe)]
    while waiting:
        if (board := waiting.pop()).knowledge() not in seen:
            seen.add(board.knowledge())
            waiting += [] if board.mover() == OVER else map(board.after, board.legal())
    assert len(seen) == 5478


@pytest.mark.parametrize("kind", [TicTacToe, Connect4])
def test_a_snapshot_brings_back_the_same_play_in_another_environment(kind):
    env, other = CompiledGameVector(kind(), 30), CompiledGameVector(kind(), 30)
    step, generator = env.reset(spawn(0, 30)), np.random.default_rng(0)
    for _ in range(40):
        step = env.step([any_legal(step, generator)])
        again = other.restore(env.snapshot())
        for name in ("observations", "masks", "acting", "alive"):
            np.testing.assert_array_equal(getattr(again, name), getattr(step, name))
        seat = env.position(0).mover()
        np.testing.assert_array_equal(env.position(0).observation(), step.observations[0][0, seat])


def test_a_snapshot_of_bare_bitboards_is_restored():
    env = CompiledGameVector(TicTacToe(), 2)
    centre = 1 << 5
    step = env.restore({"boards": np.array([[0, centre, 1, 0], [0, 0, 0, 0]])})
    assert step.acting.tolist() == [[False, True], [True, False]]
    assert env.text(0, None) == "0 1 2\n3 X 5\n6 7 8"
    assert step.masks[0][0, 1].tolist() == [cell != 4 for cell in range(9)]


@pytest.mark.parametrize(("kind", "count"), [(TicTacToe, 8), (Connect4, 2)])
def test_a_symmetry_turns_a_game_into_an_equal_one(kind, count):
    symmetries, generator = CompiledGameVector(kind(), 1).symmetries(), np.random.default_rng(0)
    assert len({tuple(each.actions) for each in symmetries}) == count
    assert (np.diff(symmetries[0].observation) == 1).all()
    for symmetry in symmetries * 10:
        board = turned = start_of(kind)
        while board.mover() != OVER:
            action = int(generator.choice(board.legal()))
            board, turned = (
                board.after(action),
                turned.after(symmetry.actions.tolist().index(action)),
            )
            assert (
                turned.observation().ravel() == board.observation().ravel()[symmetry.observation]
            ).all()
        assert (turned.mover(), turned.payoff(0)) == (OVER, board.payoff(0))


def test_the_boards_are_drawn():
    env = CompiledGameVector(TicTacToe(), 1)
    env.reset(spawn(0, 1))
    for action in (4, 0):
        env.step([np.array([[action, action]])])
    assert env.text(0, None) == "O 1 2\n3 X 5\n6 7 8"
    assert len(np.unique(env.render(0).reshape(-1, 3), axis=0)) == 4
    with pytest.raises(ValueError, match="illegal"):
        env.step([np.array([[4, 4]])])


def test_rps_pays_as_openspiels_does_under_each_symmetry():
    env, hands = RockPaperScissors(9), np.array(list(np.ndindex(3, 3)))
    states = [pyspiel.load_game("matrix_rps").new_initial_state() for _ in hands]
    for state, pair in zip(states, hands.tolist(), strict=True):
        state.apply_actions(pair)
    env.reset(None)
    for symmetry in env.symmetries():
        step = env.step([symmetry.actions[hands]])
        assert step.rewards.tolist() == [state.returns() for state in states]
        assert step.finished.all()
