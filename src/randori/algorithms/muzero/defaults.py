"""The settings of MuZero and AlphaZero that suit a task."""

import math
from collections.abc import Iterator

from randori.base.task import Defaults, Task

_MAX_WIDTH = 768
_MAX_SMALL_STATE = 16  # Numbers in an observation.


def search_defaults(task: Task, learns_rules: bool, simulations: int) -> Iterator[Defaults]:
    """As `Settings.defaults_for`. `simulations` is the number in training."""
    if task.is_board_game:
        yield from _for_boards(task, learns_rules)
    elif task.seats == 1 and learns_rules and not task.has_images:
        yield _for_control(task)
    if task.has_chance:
        # A long return is mostly noise, so look one move on, to a value that is kept fresh.
        values = {"td_steps": 1, "reanalyse_values": True, "target_updates": 20, "q_weight": 0.3}
        q_weight = 0.5 if task.seats > 1 else 0.25  # One agent's actions often differ but little.
        codes = {"chance_codes": 16, "unroll": 1, "q_weight": q_weight} if learns_rules else {}
        yield Defaults("moves with chance in them", values | codes)
    if not task.in_league:  # There the saved agents are the opponents in training.
        yield Defaults("stronger play than in training", _for_play(task, simulations))


def _for_control(task: Task) -> Defaults:
    """A small model, which fresh targets and a high replay ratio train in few steps."""
    values: dict[str, object] = {"simulations": 8, "unroll": 2, "target_updates": 50}
    values |= {"lr": (4e-3, 4e-4)}
    if task.has_chance:
        values |= {"envs": 64, "rollout": 8, "simulations": 12, "minibatch": 256}
        # Nothing searches old episodes again, so their policies go stale and are soon dropped.
        values |= {"replay_games": 1500, "lr": (4e-3, 1e-4)}
        # A one-step return is that of the policy that played. Without random moves, a state that
        # is no longer visited would keep the low value that an early policy gave it.
        values["random_share"] = 0.05
        return Defaults("one agent", values | {"updates_per_step": 0.03, "gamma": 0.95})
    values |= {"envs": 8, "td_steps": 10, "reanalyse_share": 0.25, "updates_per_step": 0.1}
    if task.observation_size <= _MAX_SMALL_STATE:
        values |= {"hidden": (64, 64), "dynamics_hidden": (64,)}
    if task.time_limit is not None:
        values["gamma"] = round(min(max(1 - 1.5 / task.time_limit, 0.99), 0.997), 4)
    return Defaults("one agent", values | {"budget": 200_000})


def _for_boards(task: Task, learns_rules: bool) -> Iterator[Defaults]:
    play = task.random_play
    # A network that need not learn where the cells are. The values are those of its own search.
    values: dict[str, object] = {"latent": 0, "bins": 11, "reanalyse_values": False}
    if task.has_chance or play.binary_share < 0.9:
        values |= {"envs": 128, "rollout": 8, "opening": 6, "hidden": (256, 128)}
        values |= {"updates_per_step": 0.02, "lr": (6e-3, 5e-4)}
        values |= {"unroll": 2, "consistency_weight": 30} if learns_rules else {}
        yield Defaults("a turn-based game", values)
        return

    is_small = play.is_small_game
    # The first layer needs a unit for each kind of line or shape.
    width = min(128 * math.ceil(task.observation_size / (32 if is_small else 14)), _MAX_WIDTH)
    values |= {"hidden": (width, 64), "normalise_observations": play.binary_share < 1}
    values |= {"opening": min(round(0.6 * play.episode_steps), 12)}
    values |= {"gamma": round(1 - 0.4 / max(play.episode_steps, 8), 3)}  # So that wins come soon.
    if is_small:
        values |= {"envs": 256, "rollout": 2, "minibatch": 256, "updates_per_step": 0.025}
        values |= {"lr": (1.2e-2, 1e-3), "budget": 100_000}
        rules = {"dynamics_hidden": (64,), "consistency_weight": 5 * task.observation_size}
    else:
        # Large batches keep two cores busy. Where the steps are the cost, each is used more.
        envs, ratio = (1024, 0.005) if task.is_compiled else (256, 0.01)
        values |= {"envs": envs, "rollout": 2048 // envs, "minibatch": 1024}
        values |= {"updates_per_step": ratio, "lr": (1.5e-2, 3e-4), "weight_decay": 0.1}
        values |= {"budget": 4_000_000 if task.is_compiled else 1_000_000}
        rules = {"consistency_weight": 35 * task.observation_size, "outcome_weight": 6}
        rules |= {"max_grad_norm": None, "td_steps": 4, "replay_fill": 10_000}
    # On a board the state is the cells themselves, and the consistency loss teaches the rules.
    values |= {"unroll": 1, **rules} if learns_rules else {}
    yield Defaults(f"a {'small' if is_small else 'large'} board game", values)


def _for_play(task: Task, simulations: int) -> dict[str, object]:
    # Under chance, PUCT may never return to a move whose first outcomes were unlucky.
    if task.is_board_game and not task.has_chance:
        return {
            "play_search": "puct",
            "play_simulations": max(min(40 * simulations, 600), 4 * simulations),
        }
    return {"play_simulations": 4 * simulations}
