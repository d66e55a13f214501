"""Asks each running job's rank 0 for its progress."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from finetune_api.progress import Progress
from finetune_api.status import Phase
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.inputs.pod_reports import read_report
from finetune_operator.inputs.records import JobRecord
from finetune_operator.manifests.pod import PROGRESS_PORT

_POLLS_PER_SECOND = 10
"""The limit over all jobs. Each poll causes at most one status write, so it limits those too."""
_MAX_RESPONSE_BYTES = 16_384
_TIMEOUT = aiohttp.ClientTimeout(total=3)

logger = logging.getLogger(__name__)


async def fetch_progress(session: aiohttp.ClientSession, url: URL) -> Progress | None:
    """Returns the pod's progress, or None for anything but a short, valid answer.

    Errors are not raised, because an unreachable port must not harm the job.
    """
    try:
        async with session.get(url, allow_redirects=False, auto_decompress=False, timeout=_TIMEOUT) as response:
            body = b""
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MAX_RESPONSE_BYTES:
                    return None
            return read_report(Progress, body) if response.status == 200 else None
    except (aiohttp.ClientError, HttpProcessingError, ValueError, TimeoutError) as error:
        logger.debug("No progress from %s: %r", url, error)
        return None


@dataclass(frozen=True)
class _Answer:
    attempt_uid: str
    progress: Progress


class Poller:
    def __init__(
        self, cache: ClusterCache, period: float, leading: asyncio.Event, enqueue: Callable[[str], None]
    ) -> None:
        self._cache = cache
        self._period = period
        self._leading = leading
        self._enqueue = enqueue
        self._answers: dict[str, _Answer] = {}

    def latest(self, job: JobRecord) -> Progress | None:
        answer, attempt = self._answers.get(job.uid), job.status.attempt
        return answer.progress if answer and attempt and answer.attempt_uid == attempt.uid else None

    async def run(self) -> None:
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
            while True:
                await self._leading.wait()
                started = time.monotonic()
                await self._round(session)
                await asyncio.sleep(started + self._period - time.monotonic())

    async def _round(self, session: aiohttp.ClientSession) -> None:
        running = [uid for uid, job in self._cache.jobs.items() if job.status.phase == Phase.RUNNING]
        self._answers = {uid: self._answers[uid] for uid in running if uid in self._answers}
        async with asyncio.TaskGroup() as polls:
            for uid in running:
                polls.create_task(self._poll(session, uid))
                await asyncio.sleep(1 / _POLLS_PER_SECOND)

    async def _poll(self, session: aiohttp.ClientSession, uid: str) -> None:
        job = self._cache.jobs.get(uid)
        if job is None or (attempt := job.status.attempt) is None:
            return
        for pod in self._cache.pods_of(job):
            if pod.attempt_uid == attempt.uid and pod.index == 0 and pod.alive and pod.address:
                url = URL.build(scheme="http", host=pod.address, port=PROGRESS_PORT, path="/progress")
                progress = await fetch_progress(session, url)
                if progress and progress != self.latest(job):
                    self._answers[uid] = _Answer(attempt.uid, progress)
                    self._enqueue(uid)
