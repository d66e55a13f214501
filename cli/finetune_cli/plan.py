"""`finetune plan`: which GPUs a job would get, and why."""

from typing import TYPE_CHECKING

from finetune_api.printable import printable
from finetune_cli.cluster.client import ClusterError
from finetune_cli.cluster.options import Connection, NodesFile, connected
from finetune_cli.options import Format, ManifestFile, Mounts, OutputFormat, parse_mounts
from finetune_cli.output import emit, print_fields

if TYPE_CHECKING:
    from finetune_api.plan import Plan


@connected
def plan(
    connection: Connection,
    file: ManifestFile,
    nodes_file: NodesFile = None,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Show which GPUs the job would get, and why.

    Reads only the model's config and weight headers, and sizes for examples of maxLength tokens.
    """
    from finetune_api.manifest import load_manifest
    from finetune_cli.cluster.inventory import StorageLimits, fleet_from_cluster, fleet_from_file, storage_limits
    from finetune_operator.placement import plan_job
    from finetune_trainer.data.sources.model_facts import read_model_facts

    manifest, claims = load_manifest(file), parse_mounts(mount)
    if nodes_file:
        fleet, storage = fleet_from_file(nodes_file), StorageLimits([], None)
    else:
        try:
            cluster = connection.open(manifest.namespace)
            fleet, storage = fleet_from_cluster(cluster), storage_limits(cluster, manifest.spec)
        except ClusterError as error:
            raise ClusterError(f"{error}. To plan without a cluster, pass --nodes nodes.yaml") from error
    model = read_model_facts(manifest.spec.model, claims)
    planned = plan_job(manifest.spec, model, fleet, storage.volumes, single_node_claim=storage.single_node_claim)
    if output == Format.TEXT:
        _print_plan(planned)
    else:
        emit(planned.to_wire(), output)


def _print_plan(planned: "Plan") -> None:
    print_fields(
        {
            "Hardware": f"{planned.ranks} x {planned.gpu} ({planned.resource_name})" if planned.gpu else "CPU",
            "Nodes": planned.nodes,
            "Ranks on each": planned.processes_per_node,
            "Image": planned.image,
            "Attention": planned.attention,
            "Precision": planned.precision,
            "Context parallel": planned.context_parallel,
            "Micro-batch": f"{planned.micro_batch_tokens:,} tokens",
            "Activation checkpointing": "on" if planned.activation_checkpointing else "off",
            "Each pod requests": f"cpu {planned.pod.cpu}, memory {planned.pod.memory}",
        }
    )
    print("\nReasons:")
    for reason in planned.reasons:
        print(f"- {printable(reason)}")
