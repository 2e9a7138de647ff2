import collections
import random

from randori.distributed.jobs import requeue_position


def deaths_until_blame(dies):
    """Among 125 jobs with 4 attempts each, or None if all finish."""
    waiting, deaths, finished = list(range(125)), collections.Counter(), 0
    while waiting:
        job = waiting.pop(0)
        if not dies(deaths.total()):
            finished += 1
            continue
        deaths[job] += 1
        if deaths[job] == 4:
            return deaths.total()
        waiting.insert(requeue_position(finished), job)
    return None


def test_twenty_kills_at_random_are_seldom_blamed_on_one_job():
    rng = random.Random(0)
    blamed = [
        deaths_until_blame(lambda so_far: so_far < 20 and rng.random() < 0.4) for _ in range(500)
    ]
    assert sum(map(bool, blamed)) <= 5


def test_jobs_that_all_kill_their_workers_are_found_out_in_three_rounds_of_nine():
    assert deaths_until_blame(lambda so_far: True) == 3 * 9 + 1
