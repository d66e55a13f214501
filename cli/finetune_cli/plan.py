"""`finetune plan`: which GPUs a job would get, and why."""

from typing import TYPE_CHECKING

from finetune_api.errors import ClusterError
from finetune_api.printable import printable
from finetune_cli.cluster.addresses import with_parent_resolved
from finetune_cli.cluster.options import Connection, NodesFile, connected
from finetune_cli.options import Format, ManifestFile, Mounts, OutputFormat, Settings, parse_mounts, read_manifest
from finetune_cli.output import emit, print_fields

if TYPE_CHECKING:
    from finetune_api.manifest import Manifest
    from finetune_api.plan import Estimate, Plan
    from finetune_api.spec.job import FineTuneJobSpec
    from finetune_client.cluster import ClusterClient
    from finetune_operator.placement import Fleet, Limits


@connected
def plan(
    connection: Connection,
    file: ManifestFile,
    nodes_file: NodesFile = None,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
    settings: Settings = None,
) -> None:
    """Show which GPUs the job would get, and why.

    Reads only the model's config and weight headers, and sizes for examples of maxLength tokens, or else 4096.
    """
    from finetune_cli.cluster.inventory import fleet_from_file
    from finetune_operator.placement import Limits, plan_job
    from finetune_trainer.output.origins import facts_without_weights

    manifest = read_manifest(file, settings)
    if nodes_file:
        spec, fleet, limits = manifest.spec, fleet_from_file(nodes_file), Limits()
    else:
        try:
            spec, fleet, limits = _as_the_operator_sees_it(manifest, connection.open(manifest.namespace).cluster)
        except ClusterError as error:
            raise ClusterError(f"{error}. To plan without a cluster, pass --nodes nodes.yaml") from error
    if nodes_file:
        model = facts_without_weights(manifest.spec.model, parse_mounts(mount))
    else:
        with connection.files(mount, manifest.namespace) as access:
            source = with_parent_resolved(manifest.spec, access).model
            model = access.reading(lambda claims: facts_without_weights(source, claims))
    planned = plan_job(
        spec, model, fleet, limits.volumes, single_node_claim=limits.single_node_claim, queue=limits.queue
    )
    if output == Format.TEXT:
        _print_plan(planned, spec)
    else:
        emit(planned.to_wire(), output)


def _as_the_operator_sees_it(
    manifest: "Manifest", cluster: "ClusterClient"
) -> tuple["FineTuneJobSpec", "Fleet", "Limits"]:
    from finetune_cli.cluster.inventory import find_queue, fleet_from_cluster, operator_settings, storage_limits
    from finetune_operator.inputs.defaults import with_defaults
    from finetune_operator.inputs.records import KUEUE_QUEUE
    from finetune_operator.placement import Limits

    settings = operator_settings(cluster)
    defaults = settings.defaults_in(cluster.namespace)
    spec = with_defaults(manifest.spec, defaults.pod, defaults.cache_uri)
    labels = ((manifest.document.get("metadata") or {}).get("labels") or {}) | spec.pod.labels
    queue = find_queue(cluster, labels.get(KUEUE_QUEUE, defaults.queue))
    return spec, fleet_from_cluster(cluster, settings), Limits(*storage_limits(cluster, spec), queue)


def _print_plan(planned: "Plan", spec: "FineTuneJobSpec") -> None:
    claim = planned.pod.gpu_claim
    source = f"DRA class {claim.device_class_name}" if claim else planned.resource_name
    print_fields(
        {
            "Hardware": f"{planned.ranks} x {planned.gpu} ({source})" if planned.gpu else "CPU",
            "Nodes": planned.nodes,
            "Ranks on each": planned.processes_per_node,
            "Network": planned.network,
            "Image": planned.image,
            "Attention": planned.attention,
            "Precision": planned.precision,
            "Context parallel": planned.context_parallel,
            "Micro-batch": f"{planned.micro_batch_tokens:,} tokens",
            "Activation checkpointing": _checkpointing(planned),
            "Each pod requests": _requests(planned, spec),
            "Rough estimate": _estimate(planned.estimate) if planned.estimate else None,
        }
    )
    print("\nReasons:")
    for reason in planned.reasons:
        print(f"- {printable(reason)}")


def _checkpointing(planned: "Plan") -> str:
    if planned.recomputed_percent:
        return f"on, in {planned.recomputed_percent}% of the blocks"
    return "on" if planned.activation_checkpointing else "off"


def _requests(planned: "Plan", spec: "FineTuneJobSpec") -> str:
    from finetune_operator.manifests.pod import train_resources

    resources = train_resources(spec.pod.resources, planned, planned.pod)
    # Kubernetes makes a limit the request where there is none.
    only_limited = {name: amount for name, amount in resources["limits"].items() if name not in resources["requests"]}
    return ", ".join(f"{name} {amount}" for name, amount in (resources["requests"] | only_limited).items())


def _estimate(estimate: "Estimate") -> str:
    minutes = estimate.seconds / 60
    time = f"{minutes / 60:,.1f} hours" if minutes >= 90 else f"{max(1, round(minutes))} min"
    return f"{time} of training and {estimate.gpu_hours:,g} GPU-hours, for {estimate.basis}"
