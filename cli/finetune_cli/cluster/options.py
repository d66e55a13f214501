"""kubectl's options for choosing a cluster, and the job argument."""

from pathlib import Path
from typing import Annotated

import typer

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="By default that of the context.")]
Context = Annotated[str | None, typer.Option("--context", help="The kubeconfig context to use.")]
Kubeconfig = Annotated[Path | None, typer.Option("--kubeconfig", help="By default $KUBECONFIG or ~/.kube/config.")]
NodesFile = Annotated[
    Path | None, typer.Option("--nodes", help="Use this saved `kubectl get nodes -o yaml`, and no cluster.")
]
CONNECTION_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


def _job_names(ctx: typer.Context, incomplete: str) -> list[str]:
    from finetune_cli.cluster.api import Api, ClusterError

    try:
        api = Api(ctx.params.get("kubeconfig"), ctx.params.get("context"), ctx.params.get("namespace"))
        names = [job["metadata"]["name"] for job in api.items(api.job_path())]
    except ClusterError:
        return []  # An error message would land in the middle of the user's command line.
    return [name for name in names if name.startswith(incomplete)]


JobName = Annotated[str, typer.Argument(metavar="NAME", help="The FineTuneJob.", autocompletion=_job_names)]
