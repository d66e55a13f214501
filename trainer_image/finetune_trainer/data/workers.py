"""A parallel map over batches that keeps their order, and holds only a few of them in memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.limits import threads_per_rank
from finetune_trainer.base.liveness import report_alive

# A single process reads the files, and it cannot keep more workers than this busy.
_MAX_WORKERS = 32
_BATCHES_BEFORE_FORKING = 2

Item = TypeVar("Item")
Result = TypeVar("Result")

_work: Callable[[Any], Any]


def map_in_order(work: Callable[[Item], Result], items: Iterator[Item]) -> Generator[Result]:
    """Maps `work` over `items` in worker processes, and yields the results in order.

    The first batches run in this process, so that small files and early errors never wait for a pool.
    """
    items = _with_heartbeats(items)
    yield from map(work, islice(items, _BATCHES_BEFORE_FORKING))
    following = list(islice(items, 1))
    workers = min(threads_per_rank(1), _MAX_WORKERS)
    if workers == 1 or not following:
        yield from map(work, chain(following, items))
        return
    # Forked workers share the loaded tokenizer, which spawned ones would each import and load again.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(following, items):
            pending.append(pool.submit(_run, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        message = "a tokenizing process was killed, most likely for lack of memory; allow more memory or fewer cores"
        raise JobError(Reason.HOST_OUT_OF_MEMORY, message, "spec.pod.resources") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _with_heartbeats(items: Iterator[Item]) -> Iterator[Item]:
    for item in items:
        report_alive()
        yield item


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(item: Any) -> Any:
    return _work(item)
