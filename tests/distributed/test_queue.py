import asyncio
import os
import queue
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray
from fake_failing_env import eventually

import randori

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("nodes")]


@ray.remote(num_cpus=0.1, max_retries=0)
def remotely(function, *arguments):
    return function(*arguments)


@pytest.fixture(scope="module")
def _small_queue(nodes):
    return randori.Queue(3, attempts=2)


@pytest.fixture
def small_queue(_small_queue):
    yield _small_queue
    _small_queue.get_batch(_small_queue.qsize())


def test_it_is_first_in_first_out_with_exact_sizes(small_queue):
    assert (small_queue.empty(), small_queue.full(), small_queue.qsize()) == (True, False, 0)
    small_queue.put(None)
    small_queue.put_nowait_batch(iter(["again", (1, [2])]))
    assert (small_queue.empty(), small_queue.full(), small_queue.qsize(), small_queue.size()) == (
        False,
        True,
        3,
        3,
    )
    assert [small_queue.get(), small_queue.get_nowait(), *small_queue.get_nowait_batch(1)] == [
        None,
        "again",
        (1, [2]),
    ]


def test_it_raises_the_standard_librarys_errors_and_batches_are_all_or_nothing(small_queue):
    for call in (
        small_queue.get_nowait,
        lambda: small_queue.get(timeout=0.01),
        lambda: small_queue.get(False),
    ):
        with pytest.raises(queue.Empty):
            call()
    small_queue.put_batch([1, 2])
    with pytest.raises(queue.Empty):
        small_queue.get_batch(3, timeout=0.01)
    with pytest.raises(queue.Full):
        small_queue.put_batch([3, 4], timeout=0.01)
    small_queue.put(3)
    for call in (small_queue.put_nowait, lambda item: small_queue.put(item, timeout=0)):
        with pytest.raises(queue.Full):
            call(4)
    for timeout in (-1, float("nan"), "1"):
        with pytest.raises(ValueError, match="`timeout` must be"):
            small_queue.get(timeout=timeout)
        with pytest.raises(ValueError, match="`timeout` must be"):
            small_queue.put(4, timeout=timeout)
    with pytest.raises(ValueError, match="would wait for ever"):
        small_queue.get_batch(4)
    assert small_queue.get_batch(3) == [1, 2, 3]


def test_items_may_hold_arrays_references_and_queues(small_queue):
    small_queue.put({"array": np.arange(3), "reference": ray.put("kept"), "queue": small_queue})
    item = small_queue.get()
    item["array"] += 1
    item["queue"].put(item["array"].tolist())
    assert (ray.get(item["reference"]), small_queue.get()) == ("kept", [1, 2, 3])


def test_blocked_calls_complete_after_their_observer_stops_waiting(small_queue):
    taking = remotely.remote(lambda q: q.get_batch(2), small_queue)
    small_queue.put(1)
    with pytest.raises(ray.exceptions.GetTimeoutError):
        ray.get(taking, timeout=0.3)
    small_queue.put(2)
    assert ray.get(taking) == [1, 2]
    small_queue.put_batch([1, 2, 3])
    putting = remotely.remote(lambda q: q.put(4), small_queue)
    with pytest.raises(ray.exceptions.GetTimeoutError):
        ray.get(putting, timeout=0.3)
    assert [small_queue.get() for _ in range(4)] == [1, 2, 3, 4]


def test_ten_producers_and_ten_consumers_get_each_item_once(small_queue):
    def ten(work, q):
        with ThreadPoolExecutor(10) as threads:
            return list(threads.map(work, [q] * 10, range(10)))

    made = remotely.remote(ten, lambda q, n: [q.put((n, i)) for i in range(20)], small_queue)
    taken = ray.get(remotely.remote(ten, lambda q, n: [q.get() for _ in range(20)], small_queue))
    ray.get(made)
    assert sorted(sum(taken, [])) == [(n, i) for n in range(10) for i in range(20)]  # noqa: RUF017
    for own in taken:
        assert sorted(own, key=lambda item: item[0]) == sorted(own)


def test_a_consumer_that_is_killed_while_blocked_swallows_nothing(small_queue):
    blocked = remotely.remote(lambda q: (q.put(os.getpid()), q.get_batch(2)), small_queue)
    pid = small_queue.get()
    time.sleep(0.5)
    os.kill(pid, signal.SIGKILL)
    ray.wait([blocked])
    time.sleep(0.2)  # However late its call was made, it has now been blocked for a while.
    small_queue.put_batch(["a", "b"])
    assert small_queue.get_nowait_batch(2) == ["a", "b"]


def test_a_dead_consumers_item_comes_again_until_it_is_set_aside(small_queue):
    def die(q):
        with q.lease(seconds=0.3):
            os._exit(1)

    small_queue.put_batch(["poison", "food"])
    for _ in range(2):
        eventually(lambda: small_queue.qsize() == 2)
        ray.wait([remotely.remote(die, small_queue)])
    eventually(small_queue.set_aside)
    assert small_queue.set_aside() == [("poison", 2, "its lease of 0.3 s ran out")]
    with pytest.raises(KeyError), small_queue.lease():
        raise KeyError
    with small_queue.lease(seconds=3) as lease:
        time.sleep(3.3)
        assert (lease.item, lease.attempt, lease.renew()) == ("food", 2, True)
    assert (lease.ack(), small_queue.qsize(), len(small_queue.set_aside())) == (False, 0, 1)


def test_an_async_actor_can_put_while_it_waits_to_get():
    @ray.remote(num_cpus=0)
    class Both:
        async def trade(self, shared):
            getting = asyncio.ensure_future(shared.get_async())
            await asyncio.sleep(0.2)
            await shared.put_async({"late": 1})
            return await getting

    one = randori.Queue(1)
    actor = Both.remote()
    assert ray.get(actor.trade.remote(one), timeout=120) == {"late": 1}
    with pytest.raises(queue.Empty):
        asyncio.run(one.get_async(timeout=0.01))
    one.put(1)
    with pytest.raises(queue.Full):
        asyncio.run(one.put_async(2, block=False))


def test_the_example_in_the_manual_works(capsys):
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], names := {})
    assert (capsys.readouterr().out, names["jobs"].get(), names["lease"].ack()) == (
        "a\n",
        "b",
        False,
    )


def test_a_queue_that_is_shut_down_says_so():
    gone = randori.Queue()
    gone.shutdown()
    with pytest.raises(randori.RandoriError, match="queue is gone"):
        gone.get()
