"""What the pod runs. Its first process only waits, and a second answers the command on standard input and output."""

import argparse
import sys
import tempfile
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from finetune_api.assignment import CLAIMS_FOLDER
from finetune_api.errors import JobError
from finetune_api.uris import parse_uri
from finetune_client.files import messages
from finetune_client.files.folder import DirectFolder, Folder
from finetune_trainer.base.storage.failures import s3_cause, storage_error
from finetune_trainer.base.storage.locations import resolve_mounted

_KEEP_ALIVE_SECONDS = 15
_IDLE_SECONDS = 120
_IN_USE = Path(tempfile.gettempdir(), "in-use")


def serve(folder: Folder, requests: IO[bytes], answers: IO[bytes]) -> None:
    sending = threading.Lock()
    ended = threading.Event()

    def send(content: bytes) -> None:
        with sending:
            answers.write(content)
            answers.flush()

    def keep_alive() -> None:
        """Sends keep-alives, because load balancers cut an idle connection, such as this one while a file is hashed."""
        while not ended.wait(_KEEP_ALIVE_SECONDS):
            _IN_USE.touch()
            send(messages.KEEP_ALIVE)

    threading.Thread(target=keep_alive, daemon=True).start()
    try:
        while True:
            send(_answer(folder, *messages.receive(requests)))
    except EOFError:
        return
    finally:
        ended.set()
        folder.discard()


def _answer(folder: Folder, request: dict[str, Any], payload: bytes) -> bytes:
    arguments = [payload] if request["call"] == "append" else request["arguments"]
    try:
        result = getattr(folder, request["call"])(*arguments)
    except JobError as error:
        return messages.encode({"refusal": [error.reason, error.message]})
    except Exception as error:
        named = storage_error(error, "spec.output.uri", writing=False) if s3_cause(error) else None
        if named:
            return messages.encode({"error": [None, named.message]})
        if not isinstance(error, OSError):
            raise
        return messages.encode({"error": [error.errno, error.strerror or str(error)]})
    return messages.encode({}, result) if isinstance(result, bytes) else messages.encode({"result": result})


def wait() -> None:
    """Returns once the pod has been idle for a while, so that the pod of a killed command ends and frees its volume."""
    _IN_USE.touch()
    while time.time() - _IN_USE.stat().st_mtime < _IDLE_SECONDS:
        time.sleep(_KEEP_ALIVE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="the protocol version of the command line")
    parser.add_argument("uri", nargs="?", help="the folder to serve; without it, wait until the pod is idle")
    arguments = parser.parse_args()
    if arguments.version != messages.VERSION:
        sys.exit(f"this cluster runs version {version('finetune-operator')}; install that version of the command line")
    uri = arguments.uri
    if uri is None:
        wait()
        return
    claim = parse_uri(uri).root
    root = resolve_mounted(uri, {claim: str(CLAIMS_FOLDER / claim)}, {})
    serve(DirectFolder(root), sys.stdin.buffer, sys.stdout.buffer)


if __name__ == "__main__":
    main()
