"""kubectl's options for choosing a cluster, and the job argument."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from finetune_cli.cluster.api import Api, ClusterError

NodesFile = Annotated[
    Path | None, typer.Option("--nodes", help="Use this saved `kubectl get nodes -o yaml`, and no cluster.")
]
CONNECTION_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


@dataclass(frozen=True)
class Connection:
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="By default that of the context.")] = None
    context: Annotated[str | None, typer.Option("--context", help="The kubeconfig context to use.")] = None
    kubeconfig: Annotated[
        Path | None, typer.Option("--kubeconfig", help="By default $KUBECONFIG or ~/.kube/config.")
    ] = None

    def open(self, default_namespace: str | None = None) -> Api:
        return Api(self.kubeconfig, self.context, self.namespace or default_namespace)


_OPTIONS = inspect.signature(Connection).parameters


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Offers the fields of a command's first parameter, a Connection, as options. typer has no groups of options."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        command(Connection(**{name: arguments.pop(name) for name in _OPTIONS}), **arguments)

    _, *own = inspect.signature(command).parameters.values()
    with_options.__signature__ = inspect.Signature([*own, *_OPTIONS.values()])  # type: ignore[attr-defined]
    return with_options


def command_first(arguments: list[str]) -> list[str]:
    """kubectl takes -n and its kin before the command too."""
    taken = 0
    while taken < len(arguments) and arguments[taken].partition("=")[0] in CONNECTION_FLAGS:
        taken += 1 if "=" in arguments[taken] else 2
    return [*arguments[taken : taken + 1], *arguments[:taken], *arguments[taken + 1 :]]


def _job_names(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        api = Connection(**{name: ctx.params.get(name) for name in _OPTIONS}).open()
        names = [job["metadata"]["name"] for job in api.items(api.job_path())]
    except ClusterError:
        return []  # An error message would land in the middle of the user's command line.
    return [name for name in names if name.startswith(incomplete)]


JobName = Annotated[str, typer.Argument(metavar="NAME", help="The FineTuneJob.", autocompletion=_job_names)]
