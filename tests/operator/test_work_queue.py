"""No wish to reconcile is lost, and no job is with two workers."""

import asyncio

from finetune_operator.controller.work_queue import WorkQueue


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(WorkQueue()), 60))


def test_a_key_added_while_it_is_worked_on_comes_again_afterwards_and_once():
    async def scenario(queue):
        queue.add("a")
        assert await queue.take() == "a"
        for key in "aab":
            queue.add(key)
        assert await queue.take() == "b"
        queue.done("a")
        assert (await queue.take(), len(queue)) == ("a", 0)

    run(scenario)


def test_the_earliest_delay_holds():
    async def scenario(queue):
        for delay in (3600, 0.01, 3600):
            queue.add("a", delay)
        assert len(queue) == 0
        assert await queue.take() == "a"

    run(scenario)


def test_a_failed_key_comes_back_after_a_pause():
    async def scenario(queue):
        queue.add("a")
        queue.done(await queue.take(), retry=True)
        assert len(queue) == 0
        assert await queue.take() == "a"

    run(scenario)
