"""The guided search, against a plain one and against exact answers."""

import collections
import functools
import math

import numpy as np
import pyspiel
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori import RandoriError
from randori.envs.adapters.openspiel import OpenSpielInfo, OpenSpielState
from randori.envs.builtin import TicTacToe
from randori.envs.game_state import OVER
from randori.maths.rng import spawn
from randori.maths.sampling import dirichlet, gumbels
from randori.search.guided import ModelOutput, SearchConfig, halving, search

RULES = ["puct", "gumbel"]
LEAST_SPAN = 0.01


class Table:
    """A model whose `node(path)` gives a leaf. A path is a root and then actions."""

    def __init__(self, node, roots):
        self.node, self.paths, self.calls = node, [[(root,) for root in roots]], 0

    def roots(self):
        return self.leaves()

    def expand(self, parents, actions, node):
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
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


class Plain:
    """One tree in dictionaries, written from the papers' formulas."""

    def __init__(self, root, style, noise):
        self.root, self.style, self.noise = (root,), style, noise
        self.returns = collections.defaultdict(list)  # By path.
        self.seen = [arbitrary(self.root)[1]]
        self.back_up(self.root)
        legal = np.isfinite(arbitrary(self.root)[0]).sum()
        for wanted in halving(int(min(legal, style.considered)), style.simulations):
            path = (*self.root, self.pick(self.root, wanted))
            while self.returns[path] and arbitrary(path)[3] != OVER:
                path = (*path, self.pick(path))
            self.back_up(path)

    def back_up(self, path):
        value = arbitrary(path)[1]
        for depth in range(len(path), 0, -1):
            self.returns[path[:depth]].append(value)
            value = arbitrary(path[:depth])[2] + self.style.gamma * value
            if depth > 1:
                self.seen.append(self.worth(path[:depth]))

    def worth(self, path):
        return arbitrary(path)[2] + self.style.gamma * np.mean(self.returns[path], axis=0)

    def visits(self, path):
        return np.array([len(self.returns[*path, action]) for action in range(5)])

    def normalised(self, path, untried):
        seat = arbitrary(path)[3]
        low, high = np.min(self.seen, axis=0)[seat], np.max(self.seen, axis=0)[seat]
        tried = enumerate(self.visits(path))
        worths = [self.worth((*path, a))[seat] if count else untried for a, count in tried]
        return (np.array(worths) - low) / max(high - low, LEAST_SPAN)

    def improved(self, path):
        (logits, values, _, seat), visits = arbitrary(path), self.visits(path)
        mixed = values[seat]
        if len(tried := np.flatnonzero(visits)):
            worths = [self.worth((*path, int(a)))[seat] for a in tried]
            mean = np.average(worths, weights=softmax(logits)[tried])
            mixed = (mixed + visits.sum() * mean) / (1 + visits.sum())
        return logits + (50 + visits.max()) * self.style.q_weight * self.normalised(path, mixed)

    def pick(self, path, wanted=None):
        (logits, _, _, seat), visits, style = arbitrary(path), self.visits(path), self.style
        if style.search == "puct":
            priors, count = softmax(logits), len(self.returns[path])
            if path == self.root:
                priors = (1 - style.noise_share) * priors + style.noise_share * self.noise
            weight = style.prior_weight + math.log((count + 19653) / 19652)
            scores = self.normalised(path, np.mean(self.returns[path], axis=0)[seat])
            scores += weight * priors * math.sqrt(count) / (1 + visits)
        elif path == self.root:
            scores = np.where(visits == wanted, self.improved(path) + self.noise, -np.inf)
        else:
            scores = softmax(self.improved(path)) - visits / (1 + visits.sum())
        return int(np.where(np.isfinite(logits), scores, -np.inf).argmax())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("simulations", "considered"), [(2, 16), (7, 2), (40, 4)])
def test_it_grows_the_same_trees_as_a_plain_search(rule, simulations, considered):
    style, model = SearchConfig(rule, simulations, 0.9, considered), Table(arbitrary, range(12))
    legal = np.isfinite(model.roots().logits)
    noise = dirichlet(legal, 1.0, spawn(3, 12)) if rule == "puct" else gumbels(spawn(3, 12), 5)
    found = search(model, style, LEAST_SPAN, spawn(3, 12), temperature=1.0)
    assert model.calls == simulations
    for row in range(12):
        plain = Plain(row, style, noise[row])
        visits = plain.visits(plain.root)
        assert found.visits[row].tolist() == visits.tolist()
        policy = visits / simulations if rule == "puct" else softmax(plain.improved(plain.root))
        assert found.policies[row] == pytest.approx(policy, abs=1e-4)
        worths = [plain.worth((row, int(action))) for action in np.flatnonzero(visits)]
        value = np.average(worths, axis=0, weights=policy[visits > 0])
        assert found.values[row] == pytest.approx(value, abs=1e-4)
        assert found.depths[row] == max(len(path) for path, got in plain.returns.items() if got) - 1
        line = found.lines[row][found.lines[row] >= 0].tolist()
        assert (line[0], plain.visits((row, *line)).sum()) == (found.actions[row], 0)
        for depth in range(1, len(line)):
            counts = plain.visits((row, *line[:depth]))
            assert counts[line[depth]] == counts.max()


@given(st.sampled_from(RULES), st.lists(st.integers(0, 50), min_size=2, max_size=6))
def test_a_row_finds_the_same_alone_as_among_others(rule, roots):
    def run(rows):
        model, streams = Table(arbitrary, roots[rows]), spawn(1, len(roots))[rows]
        return search(model, SearchConfig(rule, 12, 0.9), LEAST_SPAN, streams, temperature=0.5)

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

    return Table(node, range(len(positions)))


def minimax(position, seat):
    if position.mover() == OVER:
        return position.payoff(seat)
    best = max if position.mover() == seat else min
    return best(minimax(position.after(action), seat) for action in position.legal())


def endings(start, played, count):
    draw, found = np.random.default_rng(0), []
    while len(found) < count:
        position = start
        for _ in range(played + len(found) % 2):
            if position.mover() != OVER:
                position = position.after(int(draw.choice(position.legal())))
        found += [position] * (position.mover() != OVER)
    return found


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("game", ["tictactoe", "dots_and_boxes"])
def test_with_the_exact_model_it_agrees_with_minimax_whoever_moves_next(rule, game):
    if game == "tictactoe":
        positions, width = endings(TicTacToe.empty, 4, 16), 9
    else:
        spiel = pyspiel.load_game(game)
        positions, width = (
            endings(OpenSpielState(OpenSpielInfo(spiel), spiel.new_initial_state()), 8, 16),
            12,
        )
        assert any(at.after(a).mover() == at.mover() for at in positions for a in at.legal())
    found = search(exact(positions, width), SearchConfig(rule, 400), LEAST_SPAN, spawn(0, 16))
    assert {position.mover() for position in positions} == {0, 1}
    for row, position in enumerate(positions):
        seat = position.mover()
        worths = {action: minimax(position.after(action), seat) for action in position.legal()}
        best = [action for action in worths if worths[action] == max(worths.values())]
        assert found.actions[row] in best
        assert found.policies[row, best].sum() > 0.7
        assert round(found.values[row, seat]) == worths[best[0]]  # A mean, with exploration in it.
        assert found.values[row].sum() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_either_seat_wins_in_one_and_blocks(rule):
    lines = {(0, 3, 1, 4): 2, (0, 3, 1, 4, 8): 5, (0, 4, 8, 1): 7, (0, 4, 1): 2}
    model = exact([after(TicTacToe.empty, line) for line in lines], 9)
    found = search(model, SearchConfig(rule, 200, 0.95), LEAST_SPAN, spawn(0, 4))
    assert found.actions.tolist() == list(lines.values())


def test_halving_gives_each_phase_an_equal_part():
    assert halving(4, 16).tolist() == [0] * 4 + [1] * 4 + [2, 2, 3, 3, 4, 4, 5, 5]
    assert halving(1, 3).tolist() == [0, 1, 2]


def test_with_equal_worths_gumbels_action_is_a_sample_of_the_prior():
    prior = np.array([0.6, 0.3, 0.1])
    model = Table(lambda path: (np.log(prior), [0], [0], 0), range(2000))
    found = search(model, SearchConfig("gumbel", 3), LEAST_SPAN, spawn(0, 2000), temperature=1.0)
    assert np.bincount(found.actions) / 2000 == pytest.approx(prior, abs=0.03)


@pytest.mark.parametrize("temperature", [1.0, 0.5, 1e-3])
def test_puct_draws_by_visits_to_the_power_of_one_over_the_temperature(temperature):
    model = Table(lambda path: (np.log([0.7, 0.3]), [0], [0], 0), range(1000))
    style = SearchConfig("puct", 6, noise_share=0)
    found = search(model, style, LEAST_SPAN, spawn(0, 1000), temperature)
    odds = softmax(np.log(found.visits[0]) / temperature)
    assert np.mean(found.actions) == pytest.approx(odds[1], abs=0.04)


def test_a_model_that_gives_nan_stops_the_search():
    model = Table(lambda path: ([0, 0], [math.nan if len(path) > 2 else 0], [0], 0), [0])
    with pytest.raises(RandoriError, match="diverged"):
        search(model, SearchConfig("puct", 8), LEAST_SPAN, spawn(0, 1))
