"""`finetune logs`: the log of rank 0, or of the rank that failed."""

import json
import sys
from collections.abc import Iterable
from contextlib import closing
from datetime import datetime
from typing import Annotated, TextIO

import typer

from finetune_api.printable import printable
from finetune_cli.cluster.options import Connection, JobName, connected


@connected
def logs(
    connection: Connection,
    name: JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Follow the log across restarts, until the job ends or is suspended.")
    ] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Show the log of the pod that runs this rank.")] = None,
    tail: Annotated[int, typer.Option(help="Show only this many recent lines; -1 shows all.")] = -1,
) -> None:
    """Print the log of rank 0's pod, of the pod that failed, or of the prepare pod.

    Once the pods are gone, the log is read from the job's output.
    """
    from finetune_client.logs import log_chunks

    chunks = log_chunks(connection.open().cluster, name, follow=follow, rank=rank, tail=tail if tail >= 0 else None)
    with closing(chunks):
        print_log(chunks, sys.stdout)


def print_log(chunks: Iterable[bytes], stream: TextIO) -> None:
    """Prints a pod's JSON log lines: as readable text on a terminal, and byte for byte in a pipe."""
    from finetune_client.logs import split_lines

    if stream.isatty():
        for line in split_lines(chunks):
            print(printable(_readable(line.decode(errors="replace"))), file=stream, flush=True)
        return
    for chunk in chunks:
        stream.buffer.write(chunk)
        stream.buffer.flush()


def _readable(line: str) -> str:
    try:
        entry = json.loads(line)
        moment = datetime.fromisoformat(entry["timestamp"]).astimezone()
        rank = f"rank {entry['rank']}: " if entry.get("rank") else ""
        level = "" if entry["level"] == "INFO" else f"{entry['level']}: ".lower()
        traceback = f"\n{entry['exc_info']}" if "exc_info" in entry else ""
        return f"{moment:%H:%M:%S} {rank}{level}{entry['message']}{traceback}"
    except (ValueError, KeyError, TypeError):
        return line  # Libraries print plain text.
