"""A queue of job UIDs. A key is in it at most once, and with one worker at a time."""

import asyncio

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 30


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._busy: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: str, delay: float = 0) -> None:
        """Of several wishes the earliest holds. Whoever takes the key renews the later ones."""
        if key in self._wanted:
            return
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if timer and delay > 0 and timer.when() <= loop.time() + delay:
            return
        if timer:
            self._timers.pop(key).cancel()
        if delay > 0:
            self._timers[key] = loop.call_later(delay, self.add, key)
            return
        self._wanted.add(key)
        if key not in self._busy:
            self._ready.put_nowait(key)

    async def take(self) -> str:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._busy.add(key)
        return key

    def done(self, key: str, *, retry: bool = False) -> None:
        self._busy.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
        failures = self._failures.pop(key, 0)
        if retry:
            self._failures[key] = min(failures + 1, 16)
            self.add(key, min(_FIRST_RETRY_SECONDS * 2**failures, _LONGEST_RETRY_SECONDS))
