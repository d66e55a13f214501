"""`finetune cp`: moves data in and models out."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.errors import JobError
from finetune_api.printable import printable
from finetune_api.reasons import Reason
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.options import Mounts
from finetune_cli.output import RunFailed, print_note

if TYPE_CHECKING:
    from finetune_client.files.access import FileAccess
    from finetune_client.files.copying import FileCopy

_PLACES = "A local path, pvc://CLAIM/PATH, or job://NAME/PATH in a job's output."


@connected
def cp(
    connection: Connection,
    source: Annotated[str, typer.Argument(metavar="FROM", help=_PLACES)],
    target: Annotated[str, typer.Argument(metavar="TO", help="Like FROM. If it ends in /, FROM is copied into it.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files whose content differs.")] = False,
    mount: Mounts = None,
) -> None:
    """Copy a file or a folder to or from the cluster, and print each file's SHA-256.

    Files that already have the same content are skipped, so you can run it again to finish an interrupted copy.
    """
    if "://" not in source and "://" not in target:
        raise typer.BadParameter("both paths are local; write FROM or TO as pvc://CLAIM/PATH or job://NAME/PATH")
    with connection.files(mount) as access:
        copy(access, source, target, overwrite=overwrite)


def copy(access: "FileAccess", source: str, target: str, *, overwrite: bool) -> None:
    from rich.filesize import decimal

    from finetune_client.files.copying import begin_copy

    with named_file_errors():
        copies = begin_copy(access, source, target, overwrite=overwrite)
        needed = [file for file in copies if file.is_needed]
        _copy_with_progress(needed)
    skipped = f"; {len(copies) - len(needed):,} had the same content already" if len(needed) < len(copies) else ""
    print_note(f"Copied and verified {len(needed):,} file(s), {decimal(sum(file.size for file in needed))}{skipped}.")


def _copy_with_progress(copies: list["FileCopy"]) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    from finetune_client.files.copying import copy_file

    console = Console(stderr=True)
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as progress:
        task = progress.add_task("copy", total=sum(file.size for file in copies))
        for file in copies:
            sha256 = copy_file(file, lambda size: progress.advance(task, size))
            print(f"{sha256}  {printable(file.target.address)}", flush=True)


@contextmanager
def named_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"{where}{error.strerror}; free some space, and run the command again"
            raise RunFailed(JobError(Reason.DISK_FULL, message)) from error
        if isinstance(error, PermissionError) or error.errno == errno.EROFS:
            message = f"{where}{error.strerror}; on a claim, the user of the jobs' pods needs that access"
            raise JobError(Reason.ACCESS_DENIED, message) from error
        raise RunFailed(JobError(Reason.STORAGE_UNAVAILABLE, f"{where}{error.strerror or error}")) from error
