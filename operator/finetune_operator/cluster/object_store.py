"""Tracks which version of each object of one kind is the newest.

Updates come from the watch, from lists and from the replies to our own writes, so they can arrive late or twice.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from finetune_operator.inputs.records import Body

Key = tuple[str | None, str]

logger = logging.getLogger(__name__)


class _Revision(NamedTuple):
    uid: str
    version: int


def key_of(body: Body) -> Key:
    return body["metadata"].get("namespace"), body["metadata"]["name"]


class ObjectStore:
    """Calls `on_put` and `on_drop` for each update that is newer than what it knows. It keeps no bodies itself."""

    def __init__(self, on_put: Callable[[Body], None], on_drop: Callable[[Key, str], None]) -> None:
        self._on_put = on_put
        self._on_drop = on_drop
        self._present: dict[Key, _Revision] = {}
        self._dropped_at: dict[str, float] = {}

    def put(self, body: Body) -> None:
        key = key_of(body)
        seen = _Revision(body["metadata"]["uid"], int(body["metadata"]["resourceVersion"]))
        known = self._present.get(key)
        if seen.uid in self._dropped_at or (known and known.version >= seen.version):
            return
        if known and known.uid != seen.uid:
            self.drop(key, known.uid)
        self._present[key] = seen
        try:
            self._on_put(body)
        except (ValueError, LookupError, TypeError):
            logger.exception("Ignoring a malformed %s", body.get("kind"), extra={"namespace": key[0], "object": key[1]})

    def drop(self, key: Key, uid: str) -> None:
        self._dropped_at[uid] = time.monotonic()
        if (known := self._present.get(key)) and known.uid == uid:
            del self._present[key]
            self._on_drop(key, uid)

    def has_seen(self, key: Key, uid: str) -> bool:
        known = self._present.get(key)
        return uid in self._dropped_at or (known is not None and known.uid == uid)

    def drop_missing(self, namespace: str | None, listed: dict[Key, str], version: int) -> None:
        """Drops the objects that are older than a list and absent from it. The watch has missed their deletion."""
        for key, known in list(self._present.items()):
            if namespace in (None, key[0]) and known.version <= version and listed.get(key) != known.uid:
                self.drop(key, known.uid)

    def forget_dropped(self, older_than: float) -> set[str]:
        """Forgets the deletions of more than `older_than` seconds ago, and returns their UIDs."""
        old = {uid for uid, moment in self._dropped_at.items() if time.monotonic() - moment > older_than}
        for uid in old:
            del self._dropped_at[uid]
        return old
