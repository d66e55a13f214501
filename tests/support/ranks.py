"""Running a function on several gloo ranks. They are forked, so they start at once and see the test's own patches."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

DEADLINE_SECONDS = 600


def run_ranks(count, function, *args, backend="gloo"):
    """Each rank's result of `function(*args)`. The first rank to raise has its exception raised here."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        store, processes, pipes = Path(folder) / "store", [], {}
        for rank in range(count):
            receiver, sender = context.Pipe(duplex=False)
            processes.append(context.Process(target=_rank, args=(rank, count, backend, store, sender, function, args)))
            processes[-1].start()
            sender.close()
            pipes[receiver] = rank
        try:
            return _collect(pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pipes):
    results = [None] * len(pipes)
    while pipes:
        ready = wait(list(pipes), DEADLINE_SECONDS)
        assert ready, f"ranks {sorted(pipes.values())} hang"
        for pipe in ready:
            result, error = pickle.loads(pipe.recv_bytes())
            if error is not None:
                raise error
            results[pipes.pop(pipe)] = result
    return results


def settle_after_fork():
    gc.freeze()  # Collecting the parent's objects would copy all their pages.
    # torch replaces its thread pool on the first use after a fork, without a lock. Do that here, before the threads
    # with which transformers loads weights race for it.
    torch.set_num_threads(torch.get_num_threads())


def _rank(rank, count, backend, store, sender, function, args):
    settle_after_fork()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=count)
        sender.send_bytes(pickle.dumps((function(*args), None)))
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        sender.send_bytes(pickle.dumps((None, error)))
    # Leaving now would break the peers' connections and hide their own results.
    wait([multiprocessing.parent_process().sentinel], DEADLINE_SECONDS)
