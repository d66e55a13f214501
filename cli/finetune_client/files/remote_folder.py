"""A folder that a pod serves."""

import threading
from collections.abc import Callable, Sequence
from typing import IO, Any

from finetune_api.errors import ClusterError, JobError
from finetune_api.reasons import Reason
from finetune_client.files import messages
from finetune_client.files.folder import Entry, Folder
from finetune_trainer.output.contents import Item
from finetune_trainer.output.removal import RemovalPlan


class RemoteFolder(Folder):
    def __init__(self, send: Callable[[bytes], object], answers: IO[bytes]) -> None:
        self._send = send
        self._answers = answers
        self._calling = threading.Lock()
        self._is_in_call = False

    def entry(self, path: str) -> Entry | None:
        fields = self._call("entry", path)
        return Entry(*fields) if fields else None

    def children(self, path: str) -> list[Entry]:
        return [Entry(*fields) for fields in self._call("children", path)]

    def read(self, path: str, start: int, end: int | None) -> bytes:
        return bytes(self._call("read", path, start, end))

    def sha256(self, path: str) -> str:
        return str(self._call("sha256", path))

    def remove_file(self, path: str) -> None:
        self._call("remove_file", path)

    def move_file(self, path: str, target: str) -> None:
        self._call("move_file", path, target)

    def begin(self, path: str) -> None:
        self._call("begin", path)

    def append(self, content: bytes) -> None:
        self._call("append", payload=content)

    def commit(self, sha256: str) -> bool:
        return bool(self._call("commit", sha256))

    def discard(self) -> None:
        # After a call that was cut short nothing more can be sent. The server then discards the draft as it ends.
        if not self._is_in_call:
            self._call("discard")

    def outputs(self, path: str) -> list[dict[str, Any]]:
        return list(self._call("outputs", path))

    def plan_removal(self, path: str, only_checkpoints: bool) -> RemovalPlan:
        files, kept, warnings = self._call("plan_removal", path, only_checkpoints)
        return RemovalPlan([Item(*fields) for fields in files], kept, warnings)

    def remove_output(self, path: str, files: Sequence[Item], only_checkpoints: bool) -> None:
        self._call("remove_output", path, files, only_checkpoints)

    def _call(self, name: str, *arguments: Any, payload: bytes = b"") -> Any:
        with self._calling:
            self._is_in_call = True
            try:
                self._send(messages.encode({"call": name, "arguments": arguments}, payload))
                answer, content = messages.receive(self._answers)
            except (EOFError, OSError) as error:
                cause = f" ({error})" if str(error) else ""
                raise ClusterError(f"lost the connection to the pod{cause}; run the command again", 0) from error
            self._is_in_call = False
        if "refusal" in answer:
            reason, message = answer["refusal"]
            raise JobError(Reason(reason), message)
        if "error" in answer:
            raise OSError(*answer["error"], *arguments[:1])
        return answer.get("result", content)
