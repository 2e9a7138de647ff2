"""The guided search, against a plain one and against exact answers."""

import collections
import functools
import math
import os
import subprocess
import sys

import numpy as np
import pyspiel
import pytest
from fake_compiled_games import start_of
from hypothesis import given, settings
from hypothesis import strategies as st

from randori import RandoriError
from randori.envs.adapters.openspiel import OpenSpielInfo, OpenSpielState
from randori.envs.builtin import TicTacToe
from randori.envs.game_state import OVER
from randori.maths.rng import spawn
from randori.maths.sampling import dirichlet, gumbels
from randori.search.guided import ModelOutput, SearchConfig, search
from randori.search.gumbel import sequential_halving

RULES = ["puct", "gumbel"]
MIN_Q_RANGE = 0.01


class FakeModel:
    """A model whose `node(path)` gives a leaf. A path is a root and then actions."""

    def __init__(self, node, roots):
        self.node, self.paths, self.calls = node, [[(root,) for root in roots]], 0

    has_chance = False

    def roots(self):
        return self.leaves()

    def expand(self, parents, actions, draws, node):
        self.calls += 1
        moves = enumerate(zip(parents, actions.tolist(), strict=True))
        self.paths.append([(*self.paths[parent][row], action) for row, (parent, action) in moves])
        return self.leaves()

    def leaves(self):
        *floats, movers = zip(*map(self.node, self.paths[-1]), strict=True)
        return ModelOutput(
            *(np.array(each, np.float32) for each in floats), np.array(movers, np.intp)
        )


@functools.cache
def arbitrary(path, seats=3, width=5):
    """Any seat may move next, some actions are illegal, and some end the game."""
    draw = np.random.default_rng([len(path), *path])
    logits = np.where(draw.random(width) < 0.3, -np.inf, draw.normal(size=width))
    logits[draw.integers(width)] = draw.normal()
    over = len(path) > 1 and draw.random() < 0.15
    values, rewards = draw.normal(size=(2, seats))
    return logits, values * (not over), rewards, OVER if over else int(draw.integers(seats))


def softmax(logits):
    probs = np.exp(logits - logits.max())
    return probs / probs.sum()


class ReferenceSearch:
    """One tree in dictionaries, written from the papers' formulas."""

    def __init__(self, node, root, config, noise):
        self.node, self.root, self.config, self.noise = node, (root,), config, noise
        self.returns = collections.defaultdict(list)  # By path.
        self.seen = [self.node(self.root)[1]]
        self.back_up(self.root)
        legal = np.isfinite(self.node(self.root)[0]).sum()
        for wanted in sequential_halving(int(min(legal, config.considered)), config.simulations):
            path = (*self.root, self.pick(self.root, wanted))
            while self.returns[path] and self.node(path)[3] != OVER:
                path = (*path, self.pick(path))
            self.back_up(path)

    def back_up(self, path):
        value = self.node(path)[1]
        for depth in range(len(path), 0, -1):
            self.returns[path[:depth]].append(value)
            value = self.node(path[:depth])[2] + self.config.gamma * value
            if depth > 1:
                self.seen.append(self.q_value(path[:depth]))

    def q_value(self, path):
        return self.node(path)[2] + self.config.gamma * np.mean(self.returns[path], axis=0)

    def visits(self, path):
        return np.array([len(self.returns[*path, action]) for action in range(len(self.noise))])

    def normalised(self, path, untried):
        seat = self.node(path)[3]
        low, high = np.min(self.seen, axis=0)[seat], np.max(self.seen, axis=0)[seat]
        tried = enumerate(self.visits(path))
        q_values = [self.q_value((*path, a))[seat] if count else untried for a, count in tried]
        return (np.array(q_values) - low) / max(high - low, MIN_Q_RANGE)

    def improved(self, path):
        (logits, values, _, seat), visits = self.node(path), self.visits(path)
        mixed = values[seat]
        if len(tried := np.flatnonzero(visits)):
            q_values = [self.q_value((*path, int(a)))[seat] for a in tried]
            mean = np.average(q_values, weights=softmax(logits)[tried])
            mixed = (mixed + visits.sum() * mean) / (1 + visits.sum())
        return logits + (50 + visits.max()) * self.config.q_weight * self.normalised(path, mixed)

    def pick(self, path, wanted=None):
        (logits, _, _, seat), visits, config = self.node(path), self.visits(path), self.config
        if config.search == "puct":
            priors, count = softmax(logits), len(self.returns[path])
            if path == self.root:
                priors = (1 - config.noise_share) * priors + config.noise_share * self.noise
            weight = config.prior_weight + math.log((count + 19653) / 19652)
            scores = self.normalised(path, np.mean(self.returns[path], axis=0)[seat])
            scores += weight * priors * math.sqrt(count) / (1 + visits)
        elif path == self.root:
            scores = np.where(visits == wanted, self.improved(path) + self.noise, -np.inf)
        else:
            scores = softmax(self.improved(path)) - visits / (1 + visits.sum())
        return int(np.where(np.isfinite(logits), scores, -np.inf).argmax())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("simulations", "considered", "width"),
    [(2, 16, 5), (7, 2, 5), (40, 4, 5), (30, 4, 8), (30, 16, 9), (30, 4, 21)],
)
def test_it_grows_the_same_trees_as_a_plain_search(rule, simulations, considered, width):
    config = SearchConfig(rule, simulations, 0.9, considered)
    model = FakeModel(functools.partial(arbitrary, width=width), range(12))
    legal = np.isfinite(model.roots().logits)
    noise = dirichlet(legal, 1.0, spawn(3, 12)) if rule == "puct" else gumbels(spawn(3, 12), width)
    output = search(model, config, MIN_Q_RANGE, spawn(3, 12), temperature=1.0)
    assert model.calls == simulations
    for row in range(12):
        plain = ReferenceSearch(model.node, row, config, noise[row])
        visits = plain.visits(plain.root)
        assert output.visits[row].tolist() == visits.tolist()
        policy = visits / simulations if rule == "puct" else softmax(plain.improved(plain.root))
        assert output.policies[row] == pytest.approx(policy, abs=1e-4)
        q_values = [plain.q_value((row, int(action))) for action in np.flatnonzero(visits)]
        value = np.average(q_values, axis=0, weights=policy[visits > 0])
        assert output.values[row] == pytest.approx(value, abs=1e-4)
        assert (
            output.depths[row] == max(len(path) for path, got in plain.returns.items() if got) - 1
        )
        line = output.lines[row][output.lines[row] >= 0].tolist()
        assert (line[0], plain.visits((row, *line)).sum()) == (output.actions[row], 0)
        for depth in range(1, len(line)):
            counts = plain.visits((row, *line[:depth]))
            assert counts[line[depth]] == counts.max()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("legal", [(0, 8), (7, 8), (6, 9, 17), (15, 16), (18,)])
def test_among_equal_actions_it_takes_the_first_legal_one(rule, legal):
    logits = np.where(np.isin(np.arange(19), legal), 0, -np.inf)
    model = FakeModel(lambda path: (logits, [0], [0], 0), [0])
    output = search(model, SearchConfig(rule, 3, considered=1), MIN_Q_RANGE, spawn(0, 1))
    paths = [path for (path,) in model.paths]
    assert paths[1] == (0, legal[0])
    assert {action for path in paths for action in path[1:]} <= set(legal)
    assert output.actions[0] == legal[0]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("scale", "q_weight"), [(1e-40, 0.1), (1e-37, 0.1), (1e30, 1), (1, 1e37)])
def test_it_takes_only_legal_actions_at_any_scale(rule, scale, q_weight):
    def node(path):
        logits, values, rewards, mover = arbitrary(path, width=11)
        return logits, scale * values, scale * rewards, mover

    model, config = FakeModel(node, range(12)), SearchConfig(rule, 30, q_weight=q_weight)
    output = search(model, config, scale * MIN_Q_RANGE, spawn(3, 12), temperature=1.0)
    assert all(node(path[:-1])[0][path[-1]] > -np.inf for row in model.paths[1:] for path in row)
    assert output.policies.sum(axis=1) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("variable", [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_DISABLE_JIT": "1"}])
def test_it_is_also_right_without_wide_vectors_or_compiling(variable):
    command = sys.executable, "-m", "pytest", __file__, "-k", "plain_search or equal_actions"
    subprocess.run(command, env=os.environ | variable | {"NUMBA_CACHE_DIR": "cache"}, check=True)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(RULES), st.lists(st.integers(0, 50), min_size=2, max_size=6))
def test_a_row_finds_the_same_alone_as_among_others(rule, roots):
    def run(rows):
        model, rng_states = FakeModel(arbitrary, roots[rows]), spawn(1, len(roots))[rows]
        return search(model, SearchConfig(rule, 12, 0.9), MIN_Q_RANGE, rng_states, temperature=0.5)

    together = run(slice(None))
    for row in range(len(roots)):
        *columns, line = run(slice(row, row + 1))
        np.testing.assert_equal([each[0] for each in columns], [a[row] for a in together[:-1]])
        assert line[line >= 0].tolist() == [a for a in together.lines[row] if a >= 0]


def after(position, actions):
    return functools.reduce(lambda at, action: at.after(action), actions, position)


def exact(positions, width):
    """The real rules, with a flat prior and no idea of values."""

    def node(path):
        at = after(positions[path[0]], path[1:])
        before = after(positions[path[0]], path[1:-1])
        legal = np.isin(range(width), at.legal()) | (at.mover() == OVER)
        rewards = [at.payoff(seat) - before.payoff(seat) for seat in (0, 1)]
        return np.where(legal, 0, -np.inf), [0, 0], rewards, at.mover()

    return FakeModel(node, range(len(positions)))


def minimax(position, seat):
    if position.mover() == OVER:
        return position.payoff(seat)
    best = max if position.mover() == seat else min
    return best(minimax(position.after(action), seat) for action in position.legal())


def endings(start, played, count):
    draw, output = np.random.default_rng(0), []
    while len(output) < count:
        position = start
        for _ in range(played + len(output) % 2):
            if position.mover() != OVER:
                position = position.after(int(draw.choice(position.legal())))
        output += [position] * (position.mover() != OVER)
    return output


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("game", ["tictactoe", "dots_and_boxes"])
def test_with_the_exact_model_it_agrees_with_minimax_whoever_moves_next(rule, game):
    if game == "tictactoe":
        positions, width = endings(start_of(TicTacToe), 4, 16), 9
    else:
        spiel = pyspiel.load_game(game)
        positions, width = (
            endings(OpenSpielState(OpenSpielInfo(spiel), spiel.new_initial_state()), 8, 16),
            12,
        )
        assert any(at.after(a).mover() == at.mover() for at in positions for a in at.legal())
    output = search(exact(positions, width), SearchConfig(rule, 400), MIN_Q_RANGE, spawn(0, 16))
    assert {position.mover() for position in positions} == {0, 1}
    for row, position in enumerate(positions):
        seat = position.mover()
        q_values = {action: minimax(position.after(action), seat) for action in position.legal()}
        best = [action for action in q_values if q_values[action] == max(q_values.values())]
        assert output.actions[row] in best
        assert output.policies[row, best].sum() > 0.7
        assert (
            round(output.values[row, seat]) == q_values[best[0]]
        )  # A mean, with exploration in it.
        assert output.values[row].sum() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_either_seat_wins_in_one_and_blocks(rule):
    lines = {(0, 3, 1, 4): 2, (0, 3, 1, 4, 8): 5, (0, 4, 8, 1): 7, (0, 4, 1): 2}
    model = exact([after(start_of(TicTacToe), line) for line in lines], 9)
    output = search(model, SearchConfig(rule, 200, 0.95), MIN_Q_RANGE, spawn(0, 4))
    assert output.actions.tolist() == list(lines.values())


def test_halving_gives_each_phase_an_equal_part():
    assert sequential_halving(4, 16).tolist() == [0] * 4 + [1] * 4 + [2, 2, 3, 3, 4, 4, 5, 5]
    assert sequential_halving(1, 3).tolist() == [0, 1, 2]


def test_with_equal_q_values_gumbels_action_is_a_sample_of_the_prior():
    prior = np.array([0.6, 0.3, 0.1])
    model = FakeModel(lambda path: (np.log(prior), [0], [0], 0), range(2000))
    output = search(model, SearchConfig("gumbel", 3), MIN_Q_RANGE, spawn(0, 2000), temperature=1.0)
    assert np.bincount(output.actions) / 2000 == pytest.approx(prior, abs=0.03)


@pytest.mark.parametrize("temperature", [1.0, 0.5, 1e-3])
def test_puct_draws_by_visits_to_the_power_of_one_over_the_temperature(temperature):
    model = FakeModel(lambda path: (np.log([0.7, 0.3]), [0], [0], 0), range(1000))
    config = SearchConfig("puct", 6, noise_share=0)
    output = search(model, config, MIN_Q_RANGE, spawn(0, 1000), temperature)
    probs = softmax(np.log(output.visits[0]) / temperature)
    assert np.mean(output.actions) == pytest.approx(probs[1], abs=0.04)


def test_a_model_that_gives_nan_stops_the_search():
    model = FakeModel(lambda path: ([0, 0], [math.nan if len(path) > 2 else 0], [0], 0), [0])
    with pytest.raises(RandoriError, match="diverged"):
        search(model, SearchConfig("puct", 8), MIN_Q_RANGE, spawn(0, 1))


def test_a_nodes_actions_meet_the_same_draws_and_other_nodes_do_not():
    class Drawing(FakeModel):
        has_chance = True

        def expand(self, parents, actions, draws, node):
            seen[int(parents[0])].append(float(draws[0]))
            return super().expand(parents, actions, draws, node)._replace(spans=np.eye(2)[1:])

    seen = collections.defaultdict(list)
    model = Drawing(lambda path: ([0, 0, 0], [0], [0], 0), [0])
    search(model, SearchConfig("gumbel", 12), MIN_Q_RANGE, spawn(0, 1))
    assert len(seen[0]) == 3
    assert [len(set(draws)) for draws in seen.values()] == [1] * len(seen)
    assert len({draws[0] for draws in seen.values()}) == len(seen) > 1
