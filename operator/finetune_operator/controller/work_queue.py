"""A queue of job UIDs. As in client-go, a key is queued at most once and only one worker has it at a time."""

import asyncio

_FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 30


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._dirty: set[str] = set()
        self._processing: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._dirty)

    def add(self, key: str, delay: float = 0) -> None:
        """Queues the key after a delay.

        Only the key's earliest timer is kept, because each reconcile schedules the later ones again.
        """
        if key in self._dirty:
            return
        loop = asyncio.get_running_loop()
        timer = self._timers.get(key)
        if timer and delay > 0 and timer.when() <= loop.time() + delay:
            return
        if timer:
            self._timers.pop(key).cancel()
        if delay > 0:
            self._timers[key] = loop.call_later(delay, self.add, key)
            return
        self._dirty.add(key)
        if key not in self._processing:
            self._ready.put_nowait(key)

    async def take(self) -> str:
        key = await self._ready.get()
        self._dirty.remove(key)
        self._processing.add(key)
        return key

    def done(self, key: str, *, retry: bool = False) -> None:
        self._processing.remove(key)
        if key in self._dirty:
            self._ready.put_nowait(key)
        failures = self._failures.pop(key, 0)
        if retry:
            self._failures[key] = min(failures + 1, 16)
            self.add(key, min(_FIRST_RETRY_SECONDS * 2**failures, _MAX_RETRY_SECONDS))
