"""The standard input and output of a process that runs in a pod."""

import io
from contextlib import suppress

from kubernetes.client.exceptions import ApiException
from kubernetes.stream import stream
from typing_extensions import Buffer
from websocket import WebSocketException

from finetune_api.errors import ClusterError
from finetune_client.cluster import ClusterClient

_STDIN, _STDOUT = b"\0", b"\1"
_READ_TIMEOUT_SECONDS = 120
_CLOSING_SECONDS = 2
_KEPT_ERROR_BYTES = 600


class ExecStream(io.RawIOBase):
    """Reads the websocket itself, because the official client keeps a copy of all that it has received."""

    def __init__(self, cluster: ClusterClient, pod: str, container: str, command: list[str]) -> None:
        self._unread = memoryview(b"")
        self._errors = b""
        channels = {"stdin": True, "stdout": True, "stderr": True}
        try:
            self._client = stream(
                cluster.core.connect_get_namespaced_pod_exec,
                pod,
                cluster.namespace,
                container=container,
                command=command,
                _preload_content=False,
                **channels,
            )
        except ApiException as error:
            problem = f"cannot run a process in the pod {pod}, which needs permission to create and get pods/exec"
            raise ClusterError(f"{problem}: {error.reason:.400}") from error
        self._socket = self._client.sock
        self._socket.settimeout(_READ_TIMEOUT_SECONDS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        target = memoryview(buffer)
        while not self._unread:
            self._receive()
        size = min(len(target), len(self._unread))
        target[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size

    def send(self, content: bytes) -> None:
        try:
            self._socket.send_binary(_STDIN + content)
        except WebSocketException as error:
            raise ConnectionError(str(error)) from error

    def finish(self) -> None:
        """Gives the process a moment to end by itself. The pod is deleted next, whatever happens here."""
        with suppress(OSError, WebSocketException):
            self._socket.settimeout(_CLOSING_SECONDS)
            self._client.close_channel(_STDIN[0])
            while True:
                self._receive()
        self._socket.shutdown()

    def _receive(self) -> None:
        try:
            frame = self._socket.recv()
        except WebSocketException as error:
            raise ConnectionError(self._errors.decode(errors="replace").strip() or str(error)) from error
        if not frame:
            raise ConnectionError(self._errors.decode(errors="replace").strip() or "its process has ended")
        if frame[:1] == _STDOUT:
            self._unread = memoryview(frame)[1:]
        else:
            self._errors = (self._errors + frame[1:])[-_KEPT_ERROR_BYTES:]
