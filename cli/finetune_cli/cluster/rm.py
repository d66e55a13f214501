"""`finetune rm`: deletes an output, or its checkpoints."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.errors import ClusterError, JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.copy import named_file_errors
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.options import Format, Mounts, OutputFormat, parse_mounts
from finetune_cli.output import RunFailed, emit, print_note, print_table, print_warning

if TYPE_CHECKING:
    from finetune_client.files.access import FileAccess
    from finetune_trainer.output.removal import RemovalPlan

_MAX_KEPT_SHOWN = 50


@connected
def rm(
    connection: Connection,
    uri: Annotated[str, typer.Argument(metavar="URI", help="A path, pvc://CLAIM/PATH, s3://BUCKET/KEY or job://NAME.")],
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Delete only the checkpoints.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Delete an output, after listing its files and asking for confirmation. Files that you added or edited are kept.

    If the command is interrupted, run it again.
    """
    from rich.filesize import decimal

    from finetune_trainer.base.storage.failures import named_storage_errors

    if not uri:  # An unset variable in a script would otherwise name the current folder.
        raise typer.BadParameter("it is empty", param_hint="URI")
    with connection.files(mount) as access, named_file_errors(), named_storage_errors(uri):
        address = access.stored_address(uri)
        is_mounted = address.removeprefix("pvc://").partition("/")[0] in parse_mounts(mount)
        needs_cluster = uri.startswith("job://") or (uri.startswith("pvc://") and not is_mounted)
        users = _UsageCheck(access, address, needs_cluster=needs_cluster)
        users.refuse_if_in_use()
        folder, path = access.locate_outputs(uri, writable=True)
        with _not_deleted_errors(address):
            plan = folder.plan_removal(path, checkpoints)
        with redirect_stdout(sys.stdout if output == Format.TEXT else sys.stderr):
            _show(plan, address)
        if plan.files:
            if not yes:
                _ask()
            users.refuse_if_in_use()  # A job may have been created while the files were listed or the prompt was open.
            with _not_deleted_errors(address):
                folder.remove_output(path, plan.files, checkpoints)
    size = sum(file.size for file in plan.files)
    if output == Format.TEXT:
        print(f"Deleted {len(plan.files):,} file(s), {decimal(size)}.")
        return
    kept = [{"path": path, "reason": reason} for path, reason in plan.kept.items()]
    deleted = sorted(file.path for file in plan.files)
    emit({"uri": address, "deleted": deleted, "sizeBytes": size, "kept": kept, "warnings": plan.warnings}, output)


class _UsageCheck:
    """Checks whether an unfinished job in the namespace needs the output.

    A bucket or a mounted claim can be reached without a cluster, so for those the check is best-effort.
    """

    def __init__(self, access: "FileAccess", address: str, *, needs_cluster: bool) -> None:
        self._access = access
        self._address = address
        self._needs_cluster = needs_cluster
        self._asks_cluster = needs_cluster or "://" in address

    def refuse_if_in_use(self) -> None:
        from finetune_client.output_users import users_of

        if not self._asks_cluster:
            return
        try:
            user = next(users_of(self._access.connect(), self._address), None)
        except ClusterError as error:
            if self._needs_cluster:
                raise
            if error.status is not None:  # Otherwise no cluster is configured.
                print_warning(f"could not check whether a job is waiting to use this output: {error}")
            self._asks_cluster = False
            return
        if user:
            message = f"{self._address} was not deleted: {user}; let that job end, or delete it first"
            raise JobError(Reason.OUTPUT_CONFLICT, message)


@contextmanager
def _not_deleted_errors(address: str) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise JobError(error.reason, f"{address} was not deleted: {error.message}") from error


def _show(plan: "RemovalPlan", address: str) -> None:
    from rich.filesize import decimal

    groups = defaultdict(list)
    for file in plan.files:
        parts = file.path.split("/")
        depth = 2 if parts[0] == "checkpoints" else 1
        groups["/".join(parts[:depth]) + ("/" if len(parts) > depth else "")].append(file.size)
    if groups:
        print_table([[f"To delete in {address}:"]])
        print_table(
            [["", name, f"{len(sizes):,} file(s)", decimal(sum(sizes))] for name, sizes in sorted(groups.items())]
        )
    if plan.kept:
        print("To keep:")
        print_table([["", *kept] for kept in list(plan.kept.items())[:_MAX_KEPT_SHOWN]])
    if len(plan.kept) > _MAX_KEPT_SHOWN:
        print(f"   and {len(plan.kept) - _MAX_KEPT_SHOWN:,} more")
    sys.stdout.flush()
    for warning in plan.warnings:
        print_warning(warning)


def _ask() -> None:
    if not sys.stdin.isatty():
        raise JobError(Reason.INVALID_SPEC, "nothing was deleted, since there is no terminal to ask on; pass --yes")
    print_note("Delete these files? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RunFailed("nothing was deleted")
