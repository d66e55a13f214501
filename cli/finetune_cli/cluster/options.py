"""kubectl's options for choosing a cluster, and the job argument."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finetune_api.errors import ClusterError
from finetune_cli.options import parse_mounts

if TYPE_CHECKING:
    from finetune_client import Client
    from finetune_client.files.access import FileAccess

NodesFile = Annotated[
    Path | None, typer.Option("--nodes", help="Use a file from `kubectl get nodes -o yaml` instead of a cluster.")
]
CONNECTION_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


@dataclass(frozen=True)
class Connection:
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The namespace. By default, the context's.")
    ] = None
    context: Annotated[str | None, typer.Option("--context", help="The kubeconfig context to use.")] = None
    kubeconfig: Annotated[
        Path | None, typer.Option("--kubeconfig", help="The kubeconfig file. By default $KUBECONFIG or ~/.kube/config.")
    ] = None

    def open(self, default_namespace: str | None = None) -> "Client":
        from finetune_client import Client

        return Client(self.namespace or default_namespace, context=self.context, kubeconfig=self.kubeconfig)

    def files(self, mounts: list[str] | None, default_namespace: str | None = None) -> "FileAccess":
        from finetune_client.files.access import FileAccess

        return FileAccess(lambda: self.open(default_namespace).cluster, parse_mounts(mounts))


_OPTIONS = inspect.signature(Connection).parameters


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the connection flags to a command, and passes them as its first argument. typer cannot share options."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        command(Connection(**{name: arguments.pop(name) for name in _OPTIONS}), **arguments)

    _, *own = inspect.signature(command).parameters.values()
    with_options.__signature__ = inspect.Signature([*own, *_OPTIONS.values()])  # type: ignore[attr-defined]
    return with_options


def command_first(arguments: list[str]) -> list[str]:
    """Moves leading connection flags behind the command, since kubectl accepts them on either side of it."""
    flags_end = 0
    while flags_end < len(arguments) and arguments[flags_end].partition("=")[0] in CONNECTION_FLAGS:
        flags_end += 1 if "=" in arguments[flags_end] else 2
    return [*arguments[flags_end : flags_end + 1], *arguments[:flags_end], *arguments[flags_end + 1 :]]


def _job_names(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        names = [job.name for job in Connection(**{name: ctx.params.get(name) for name in _OPTIONS}).open().jobs()]
    except ClusterError:
        return []  # An error message would land in the middle of the user's command line.
    return [name for name in names if name.startswith(incomplete)]


JobName = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.", autocompletion=_job_names)]
JobNames = Annotated[
    list[str] | None, typer.Argument(metavar="NAME...", help="The jobs' names.", autocompletion=_job_names)
]
Selector = Annotated[
    str | None, typer.Option("--selector", "-l", help="Select jobs by label, such as finetune.dev/sweep=NAME.")
]
Output = Annotated[
    str, typer.Argument(metavar="OUTPUT", help="A job's name, or its output: a path, pvc://, s3:// or job://.")
]
