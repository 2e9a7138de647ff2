"""The settings of PPO that suit a task, and the discount factor that cloning shares with it."""

from collections.abc import Iterator

from randori.base.task import Defaults, Task

_MIN_GAMMA = 0.99


def ppo_defaults(task: Task) -> Iterator[Defaults]:
    """As `Settings.defaults_for`."""
    if task.seats > 1 or task.has_images:
        return
    # A limit on each iteration's KL divergence keeps a policy that is nearly right from collapsing.
    if task.continuous_actions:
        yield Defaults("continuous actions", {"lr": (1e-3, 1e-3, 1e-4), "max_kl": 0.05})
    else:
        yield Defaults("discrete actions", {"lr": (2e-3, 1e-4), "max_kl": 0.03})
    yield from discount_defaults(task)


def discount_defaults(task: Task) -> Iterator[Defaults]:
    """A horizon that is long enough to see a slow failure coming, and within the episode."""
    if task.seats > 1 or task.has_images:
        return
    gamma = 0.995 if task.continuous_actions else 0.998
    if task.time_limit is None:
        yield Defaults("episodes of unknown length", {"gamma": gamma})
    else:
        gamma = round(min(max(1 - 2 / task.time_limit, _MIN_GAMMA), gamma), 4)
        yield Defaults(f"episodes of up to {task.time_limit:,} steps", {"gamma": gamma})
