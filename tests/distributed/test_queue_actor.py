"""The queue's rules, with no Ray in the way."""

import asyncio
import collections

from hypothesis import given
from hypothesis import strategies as st

from randori.distributed.batching import Batcher
from randori.distributed.queue_actor import AGAIN, FragmentQueue, JobQueue, QueueActor


def synchronous(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), 60))


async def started(call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    return task


@given(st.integers(0, 5), st.lists(st.tuples(st.booleans(), st.integers(0, 4)), max_size=30))
def test_it_agrees_with_a_plain_bounded_list(maxsize, calls):
    async def check():
        queue, model = QueueActor(maxsize, 1), collections.deque()
        for number, (putting, count) in enumerate(calls):
            if putting:
                items = [(number, i) for i in range(count)]
                fits = not maxsize or len(model) + count <= maxsize
                assert bool(await queue.put(items, 0)) == fits
                model.extend(items * fits)
            else:
                oldest = [model.popleft() for _ in range(count)] if count <= len(model) else None
                assert await queue.take(count, 0) == oldest
            assert await queue.counts() == [len(model), 0]

    asyncio.run(check())


@synchronous
async def test_blocked_producers_go_in_the_order_in_which_they_came():
    queue = QueueActor(1, 1)
    puts = [await started(queue.put([n], None)) for n in range(4)]
    assert [each.done() for each in puts] == [True, False, False, False]
    assert [await queue.take(1, 0) for _ in range(5)] == [[0], [1], [2], [3], None]


@synchronous
async def test_a_taker_that_has_waited_long_is_handed_nothing_and_asked_to_come_again():
    queue = QueueActor(0, 1)
    old = await started(queue.take(1, None))
    await asyncio.sleep(0.15)
    await queue.put(["a"], 0)
    assert (await old, await queue.take(1, 0)) == (AGAIN, ["a"])


@synchronous
async def test_a_lease_keeps_its_room_and_comes_back_first():
    queue = QueueActor(2, 3)
    await queue.put(["a", "b"], 0)
    lease_id, item, attempt = await queue.lease(None, "ann", 0)
    assert (item, attempt, await queue.put(["c"], 0)) == ("a", 1, None)
    await queue.release_all("ann", "died")
    assert not await queue.ack(lease_id)
    assert await queue.lease(None, "ann", 0) == AGAIN
    lease_id, item, attempt = await queue.lease(None, "bob", 0)
    waiting = await started(queue.put(["c"], None))
    assert (item, attempt, await queue.ack(lease_id), await waiting) == ("a", 2, True, True)
    assert await queue.take(2, 0) == ["b", "c"]


@given(st.permutations(range(4)))
def test_items_that_come_back_in_any_order_are_delivered_in_their_first(order):
    async def check():
        queue = QueueActor(0, 3)
        await queue.put(list("abcde"), 0)
        for _ in range(2):
            leases = [await queue.lease(None, None, 0) for _ in range(4)]
            for index in order:
                await queue.release(leases[index][0], "no")
        assert await queue.take(5, 0) == list("abcde")

    asyncio.run(check())


@synchronous
async def test_an_item_that_uses_up_its_attempts_is_set_aside():
    queue = QueueActor(0, 2)
    await queue.put(["bad"], 0)
    await queue.release((await queue.lease(None, None, 0))[0], "no")
    await queue.lease(0.001, None, 0)
    while not await queue.set_aside():
        await asyncio.sleep(0.001)
    assert await queue.set_aside() == [("bad", 2, "its lease of 0.001 s ran out")]
    assert await queue.counts() == [0, 0]


@synchronous
async def test_a_job_has_one_result_even_if_its_first_holder_was_only_thought_dead():
    queue = JobQueue(2)
    await queue.put(["job"], 0)
    first = await queue.lease(None, "ann", 0)
    await queue.release_all("ann", "hung")
    second = await queue.lease(None, "bob", 0)
    await queue.finish(first[0], "ann's")
    await queue.finish(second[0], "bob's")
    assert await queue.results() == [("job", "bob's", None)]


@synchronous
async def test_a_burst_of_deaths_is_not_all_blamed_on_one_job():
    queue, held = JobQueue(2), []
    await queue.put(list("abcde"), 0)
    for holder in "1234":
        held.append((await queue.lease(None, holder, 0))[1])
        await queue.release_all(holder, "died", min_position=2)
    assert held == list("abca")
    assert await queue.results() == [("a", None, "died")]


@synchronous
async def test_a_worker_hears_of_weights_only_when_its_own_are_stale():
    queue = FragmentQueue(2, 1)
    await queue.publish(3, "third")
    assert [await queue.put_fragment("x", version) for version in (3, 2)] == [None, "third"]
    held_up = await started(queue.put_fragment("y", 3))
    await queue.publish(4, "fourth")
    assert not held_up.done()
    assert (await queue.take_fragments(1), await held_up) == ((["x"], 2), "fourth")


@synchronous
async def test_a_batch_is_answered_when_it_is_full_or_everyone_waits_or_time_is_up():
    batches = []

    def double(requests):
        batches.append(requests)
        return [2 * each for each in requests]

    patient = Batcher(double, max_rows=10, num_callers=3, max_wait_seconds=1000)
    assert await asyncio.gather(patient.submit(1, 4), patient.submit(2, 6)) == [2, 4]
    assert await asyncio.gather(*(patient.submit(n, 1) for n in (3, 4, 5))) == [6, 8, 10]
    hasty = Batcher(double, max_rows=10, num_callers=3, max_wait_seconds=0.01)
    assert await asyncio.gather(hasty.submit(6, 1), hasty.submit(7, 1)) == [12, 14]
    assert batches == [[1, 2], [3, 4, 5], [6, 7]]
    failed = await asyncio.gather(hasty.submit(None, 1), hasty.submit(1, 1), return_exceptions=True)
    assert [type(each) for each in failed] == [TypeError, TypeError]
