"""Starts the operator."""

import argparse
import asyncio
import gc
import socket
from pathlib import Path

from finetune_operator.cluster.api import Api
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.cluster.discovery import served_kinds, until_changed
from finetune_operator.cluster.lease import Lease
from finetune_operator.cluster.resync import Resync
from finetune_operator.cluster.watches import until_served, watch
from finetune_operator.controller import monitoring
from finetune_operator.controller.polling import Poller
from finetune_operator.controller.reconcile import Reconciler
from finetune_operator.controller.work_queue import WorkQueue
from finetune_operator.inputs.settings import Settings
from finetune_operator.placement import Fleet

_WORKERS = 32
_ALLOCATIONS_PER_COLLECTION = 20_000
"""At Python's default of 700, the collector scans each parsed API object, which is about to be freed anyway."""


async def run(options: argparse.Namespace) -> None:
    settings = Settings.model_validate_json(options.settings.read_bytes())
    monitoring.log_as_json(settings.log_level)
    api, queue = await Api.connect(), WorkQueue()
    optional_kinds = await served_kinds(api)
    cache = ClusterCache(Fleet(settings.placement), settings, queue.add, optional_kinds)
    resync = Resync(api, cache, settings.namespaces)
    lease = Lease(api, options.lease_namespace, options.lease, options.identity)
    poller = Poller(cache, settings.timing.progress, lease.held, queue.add)
    reconciler = Reconciler(api, cache, queue, poller)

    async def lead() -> None:
        await resync.complete.wait()
        await lease.run(cache.record_outage)

    restart = asyncio.Event()

    async def follow_apis() -> None:
        await until_changed(api, optional_kinds)
        restart.set()

    coroutines = [
        monitoring.serve(options.port, cache, queue, lease.held, resync.complete.is_set),
        resync.run(),
        lead(),
        follow_apis(),
        poller.run(),
        *(reconciler.work(lease.held) for _ in range(_WORKERS)),
    ]
    try:
        # A failure in any task ends the process, and Kubernetes starts it again.
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            await until_served(api)
            await watch(api, cache, settings.namespaces, resync.request, restart)
            for task in tasks:
                task.cancel()
    finally:
        await lease.release()
        await api.client.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m finetune_operator", description="The FineTuneJob operator.")
    parser.add_argument("--settings", type=Path, required=True, help="the JSON file that the chart writes")
    parser.add_argument("--lease-namespace", required=True, help="where the replicas keep their Lease")
    parser.add_argument("--lease", default="finetune-operator", help="the Lease's name")
    parser.add_argument("--identity", default=socket.gethostname(), help="this replica's name in the Lease")
    parser.add_argument("--port", type=int, default=8080, help="for /healthz, /readyz and /metrics")
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
