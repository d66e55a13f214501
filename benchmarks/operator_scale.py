"""The operator against a real API server, scheduler and Job controller, with nodes that are only API objects."""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from aiohttp import web

from finetune_api import labels
from finetune_operator.cluster.api import EVENTS, FINETUNE_JOBS, JOBS, NODES, PODS, SERVICES, Api, ResourceType
from finetune_operator.inputs.records import Body
from finetune_operator.manifests.pod import PROGRESS_PORT

REPO = Path(__file__).parents[1]
CONCURRENCY = 32
METRICS_PORT = 18080
NAMESPACES = ResourceType("v1", "Namespace", "namespaces", namespaced=False)
SHAPE = {"layers": 32, "hiddenSize": 4096, "intermediateSize": 14336, "attentionHeads": 32, "keyValueHeads": 8}
LLAMA_8B = SHAPE | {"modelType": "llama", "parameters": 8_030_261_248, "headSize": 128, "vocabularySize": 128_256}
DATA = dict.fromkeys(("rows", "examples", "tokens", "trainedTokens", "longest"), 2048) | {"dropped": 0, "truncated": 0}
FACTS = {"model": LLAMA_8B | {"tiedEmbeddings": False}, "data": DATA | {"format": "messages"}}
PREPARED = {"terminated": {"exitCode": 0, "message": json.dumps({"result": "prepared", "facts": FACTS})}}
GPUS = ("NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-80GB", "NVIDIA-L40S", "NVIDIA-H200")


def node(index: int) -> Body:
    """About 15 KB, like a real GPU node."""
    name = f"node-{index}"
    features = {f"feature.node.kubernetes.io/cpu-cpuid.F{number}": "true" for number in range(60)}
    own = {"kubernetes.io/hostname": name, "nvidia.com/gpu.product": GPUS[index % len(GPUS)]}
    images = [{"names": [f"registry.example.com/team/image-{n}@sha256:{n:064}"], "sizeBytes": 10**9} for n in range(50)]
    room = {"cpu": "96", "memory": "1000Gi", "ephemeral-storage": "3000Gi", "pods": "110", "nvidia.com/gpu": "8"}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": features | own}, "status": status | {"images": images}}


def job(namespace: str, index: int, max_gpus: int | None) -> Body:
    uris = {"model": {"uri": "hf://a/b"}, "dataset": {"uri": "s3://data/rows"}, "output": {"uri": f"s3://out/{index}"}}
    # With no node controller, nothing lifts the taint that a new node gets.
    pod = {"tolerations": [{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}]}
    identity = {"apiVersion": FINETUNE_JOBS.api_version, "kind": FINETUNE_JOBS.name}
    spec = uris | {"pod": pod} | ({"resources": {"maxGpus": max_gpus}} if max_gpus else {})
    return identity | {"metadata": {"namespace": namespace, "name": f"job-{index}"}, "spec": spec}


async def each(items: Iterable[Any], action: Callable[[Any], Awaitable[object]]) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await action(item)

    await asyncio.gather(*(work() for _ in range(CONCURRENCY)))


class Bench:
    def __init__(self, api: Api, session: aiohttp.ClientSession, max_gpus: int | None) -> None:
        self.api, self.session, self.max_gpus = api, session, max_gpus

    async def create_job(self, namespace: str, index: int) -> Body:
        return await self.api.create(FINETUNE_JOBS, job(namespace, index, self.max_gpus))

    async def set_container(self, pod: Body, phase: str, state: Body) -> None:
        """As a kubelet would."""
        container = {"name": labels.CONTAINER, "image": "", "imageID": "", "ready": False, "restartCount": 0}
        status = {"phase": phase, "podIP": "127.0.0.1", "containerStatuses": [container | {"state": state}]}
        path = PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"])
        await self.api.merge(f"{path}/status", {"status": status})

    @asynccontextmanager
    async def arrivals(
        self, kind: ResourceType, namespace: str, stage: str
    ) -> AsyncIterator[defaultdict[str, asyncio.Future[Body]]]:
        """For each job's name, a future of its first child of that kind."""
        futures: defaultdict[str, asyncio.Future[Body]] = defaultdict(asyncio.Future)
        url = f"{self.api.configuration.host}{kind.path(namespace)}?watch=true&labelSelector={labels.STAGE}={stage}"
        headers = {"Authorization": await self.api.authorization()}

        async def read() -> None:
            # The API server closes a watch that falls behind. A new one begins with every object that exists.
            while True:
                stream = await self.api.client.call_api(
                    "GET", f"{url}&resourceVersion=0", headers, _request_timeout=3600
                )
                async with stream.response:
                    async for line in stream.response.content:
                        assert not line.startswith(b'{"type":"ERROR"'), line
                        if line.startswith(b'{"type":"ADDED"'):
                            body = json.loads(line)["object"]
                            if not (future := futures[body["metadata"]["labels"][labels.JOB_NAME]]).done():
                                future.set_result(body)

        async with asyncio.timeout(900), asyncio.TaskGroup() as group:
            reader = group.create_task(read())
            yield futures
            reader.cancel()

    async def submit(self, namespace: str, count: int, *, together: bool) -> list[tuple[float, float]]:
        """Takes jobs as far as their Job. Returns, for each, the two waits for the operator."""
        waits = []
        async with self.arrivals(PODS, namespace, "prepare") as pods, self.arrivals(JOBS, namespace, "train") as jobs:
            if together:
                applying = each(range(count), lambda index: self.create_job(namespace, index))

                async def finish(index: int) -> None:
                    await self.set_container(await pods[f"job-{index}"], "Succeeded", PREPARED)

                await asyncio.gather(applying, each(range(count), finish), *(jobs[f"job-{i}"] for i in range(count)))
            for index in () if together else range(count):
                applied = time.monotonic()
                await self.create_job(namespace, index)
                pod = await pods[f"job-{index}"]
                first_wait = time.monotonic() - applied
                await asyncio.sleep(0.1)
                ended = time.monotonic()
                await self.set_container(pod, "Succeeded", PREPARED)
                await jobs[f"job-{index}"]
                waits.append((first_wait, time.monotonic() - ended))
                await asyncio.sleep(0.1)
        return waits

    async def items(self, kind: ResourceType, namespace: str, query: str) -> list[Body]:
        found: list[Body] = (await self.api.call("GET", f"{kind.path(namespace)}?{query}"))["items"]
        return found

    async def metric(self, name: str) -> float:
        async with self.session.get(f"http://127.0.0.1:{METRICS_PORT}/metrics") as response:
            lines = (await response.text()).splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    async def until(self, name: str, holds: Callable[[float], bool]) -> None:
        while True:
            with suppress(aiohttp.ClientConnectionError):
                if holds(await self.metric(name)):
                    return
            await asyncio.sleep(0.25)

    async def quiet(self) -> None:
        """Until the operator has had nothing to do for longer than its shortest timer."""
        before, passes = -1.0, await self.metric("finetune_operator_reconcile_seconds_count")
        while passes != before:
            await asyncio.sleep(6)
            before, passes = passes, await self.metric("finetune_operator_reconcile_seconds_count")

    async def usage(self, operator: psutil.Process, seconds: float) -> str:
        writes, cpu = await self.metric("finetune_operator_writes_total"), sum(operator.cpu_times()[:2])
        await asyncio.sleep(seconds)
        share = (sum(operator.cpu_times()[:2]) - cpu) / seconds
        writes = await self.metric("finetune_operator_writes_total") - writes
        return f"{writes:.0f} writes in {seconds} s, {share:.1%} of a core"

    async def replay(self, source: str, namespace: str, count: int) -> None:
        """The writes of a burst, made by a client that needs to watch and decide nothing."""
        (status,) = [j["status"] for j in await self.items(FINETUNE_JOBS, source, "fieldSelector=metadata.name=job-0")]
        samples = {kind: (await self.items(kind, source, "limit=1"))[0] for kind in (SERVICES, JOBS, EVENTS)}
        samples[PODS] = (await self.items(PODS, source, f"labelSelector={labels.STAGE}=prepare"))[0]
        for key in ("selector", "manualSelector"):
            del samples[JOBS]["spec"][key]
        samples[JOBS]["spec"]["template"]["metadata"]["labels"] = {}
        samples[PODS]["spec"].pop("nodeName", None)
        samples[EVENTS]["involvedObject"]["namespace"] = namespace

        async def write_all(index: int) -> None:
            owner = await self.create_job(namespace, index)
            path = f"{FINETUNE_JOBS.path(namespace, owner['metadata']['name'])}/status"

            async def create(kind: ResourceType, suffix: str = "") -> Body:
                metadata = {"namespace": namespace, "name": f"job-{index}{suffix}"}
                return await self.api.create(kind, samples[kind] | {"metadata": metadata})

            async def report(step: str, *later: str) -> None:
                value = {key: part for key, part in status.items() if key not in later} | {"message": step}
                await self.api.patch(path, [{"op": "add", "path": "/status", "value": value}])
                await create(EVENTS, step)

            pod = await create(PODS)
            await report("-preparing", "facts", "plan")
            await self.set_container(pod, "Succeeded", PREPARED)
            await report("-prepared", "plan")
            await create(SERVICES)
            await create(JOBS)
            await report("-planned")

        await each(range(count), write_all)


@asynccontextmanager
async def rank_zero() -> AsyncIterator[None]:
    """Answers for every job, each time with a new step."""
    steps = itertools.count(1)

    async def progress(_: web.BaseRequest) -> web.Response:
        return web.json_response({"progress": {"step": next(steps), "totalSteps": 10**6, "secondsLeft": 10**6}})

    runner = web.ServerRunner(web.Server(progress))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", PROGRESS_PORT).start()
    try:
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def running_operator(bench: Bench) -> AsyncIterator[psutil.Process]:
    with tempfile.NamedTemporaryFile("w") as settings:
        print(json.dumps({"logLevel": "warning"}), file=settings, flush=True)
        options = [f"--settings={settings.name}", "--lease-namespace=default", f"--port={METRICS_PORT}"]
        operator = psutil.Popen([sys.executable, "-m", "finetune_operator", *options])
        started = time.monotonic()
        try:
            await bench.until("finetune_operator_leader", bool)
            print(f"ready after {time.monotonic() - started:.1f} s")
            yield operator
        finally:
            peak = next(
                line for line in Path(f"/proc/{operator.pid}/status").read_text().splitlines() if "VmHWM" in line
            )
            print(f"peak memory {int(peak.split()[1]) / 1000:.0f} MB")
            operator.terminate()
            operator.wait()


async def measure(bench: Bench, jobs: int, nodes: int) -> None:
    for name in ("single", "burst", "plain"):
        await bench.api.create(NAMESPACES, {"metadata": {"name": name}})
    await each(range(nodes), lambda index: bench.api.create(NODES, node(index)))
    async with running_operator(bench) as operator:
        waits = await bench.submit("single", 100, together=False)
        for what, times in zip(("apply to first child", "child's end to next"), zip(*waits, strict=True), strict=True):
            p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
            print(f"{what}: median {statistics.median(times) * 1000:.0f} ms, p99 {p99 * 1000:.0f} ms")
        await bench.quiet()

        writes, cpu = await bench.metric("finetune_operator_writes_total"), sum(operator.cpu_times()[:2])
        started = time.monotonic()
        await bench.submit("burst", jobs, together=True)
        burst, cpu = time.monotonic() - started, sum(operator.cpu_times()[:2]) - cpu
        await bench.quiet()
        writes = await bench.metric("finetune_operator_writes_total") - writes
        print(f"burst: {burst:.1f} s, {cpu:.1f} s of the operator's CPU, {writes / jobs:.1f} writes a job")
        print(f"at rest: {await bench.usage(operator, 15)}")

        async with rank_zero():
            pods = await bench.items(PODS, "burst", f"labelSelector={labels.STAGE}=train")
            await each(pods, lambda pod: bench.set_container(pod, "Running", {"running": {}}))
            await bench.until('finetune_operator_jobs{phase="Running"}', lambda running: running == jobs)
            await asyncio.sleep(5)
            print(f"polling: {await bench.usage(operator, 15)}")
    async with running_operator(bench):
        print("(that was a restart, with all those jobs)")

    started = time.monotonic()
    await bench.replay("burst", "plain", jobs)
    plain = time.monotonic() - started
    print(f"the same writes by a plain client: {plain:.1f} s; the operator takes {burst / plain:.2f} times that")


async def inside(jobs: int, nodes: int, max_gpus: int | None) -> None:
    subprocess.run(["kubectl", "apply", "--server-side", "-f", REPO / "crds/finetunejobs.yaml"], check=True)
    api = await Api.connect()
    async with api.client, aiohttp.ClientSession() as session:
        await measure(Bench(api, session, max_gpus), jobs, nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[100, 1000], help="each on five times as many nodes")
    parser.add_argument("--max-gpus", type=int, help="gives every job this resources.maxGpus")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside and "FINETUNE_E2E_CONTROL" in os.environ:
        return asyncio.run(inside(options.jobs[0], 5 * options.jobs[0], options.max_gpus))
    for jobs in options.jobs:
        print(f"== {jobs} jobs on {5 * jobs} nodes", flush=True)
        script = [sys.executable, "-u", __file__, "--inside", f"--jobs={jobs}"]
        script += [f"--max-gpus={options.max_gpus}"] if options.max_gpus else []
        subprocess.run([REPO / "hack/cluster.sh", "run", "--api-only", *script], check=True)
    return None


if __name__ == "__main__":
    main()
