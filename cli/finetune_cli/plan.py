"""`finetune plan`: which GPUs a job would get, and why."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from finetune_api.errors import ClusterError
from finetune_api.printable import printable
from finetune_cli.cluster.options import Connection, NodesFile, connected
from finetune_cli.options import Format, ManifestFile, Mounts, OutputFormat, Settings, parse_mounts, read_manifest
from finetune_cli.output import emit, print_fields, print_trainer_notes, print_warning

if TYPE_CHECKING:
    from pathlib import Path

    from finetune_api.facts import Facts, NamedModelFacts
    from finetune_api.manifest import Manifest
    from finetune_api.plan import Estimate, Plan
    from finetune_api.spec.job import FineTuneJobSpec
    from finetune_client.cluster import ClusterClient
    from finetune_client.files.access import FileAccess
    from finetune_operator.inputs import settings as chart
    from finetune_operator.inputs.namespace_rules import NamespaceRules
    from finetune_operator.placement import Fleet, Limits

ReadData = Annotated[
    bool, typer.Option("--read-data", help="Tokenize the dataset, and estimate memory and time from its real examples.")
]


class _PlanInputs(NamedTuple):
    """All that a plan depends on, besides the model and the data."""

    spec: "FineTuneJobSpec"
    """The job's spec, with the chart's defaults applied."""
    fleet: "Fleet"
    limits: "Limits"
    settings: "chart.Settings"
    rules: "NamespaceRules"
    output_capacity: int | None = None


@connected
def plan(
    connection: Connection,
    file: ManifestFile,
    nodes_file: NodesFile = None,
    read_data: ReadData = False,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
    settings: Settings = None,
) -> None:
    """Show which GPUs the job would get, and why.

    Without --read-data it reads only the models' configs and weight headers, and sizes for examples of maxLength
    tokens, or else 4096.
    """
    from finetune_api.literal_fields import check_literal_fields, refuse_all_linear
    from finetune_client.addresses import with_jobs_resolved
    from finetune_operator.decisions.completion import completed_plan
    from finetune_operator.placement import plan_job
    from finetune_trainer.output.origins import facts_of_named_models

    manifest = read_manifest(file, settings)
    check_literal_fields(manifest.spec)
    refuse_all_linear(manifest.spec)
    if nodes_file:
        found = _from_file(manifest, nodes_file)
    else:
        try:
            found = _from_cluster(manifest, connection.open(manifest.namespace).cluster)
        except ClusterError as error:
            advice = "To plan without a cluster, pass --nodes nodes.yaml"
            raise ClusterError(f"{error}. {advice}", error.status) from error
    facts: NamedModelFacts
    if nodes_file and not read_data:
        facts = facts_of_named_models(manifest.spec, parse_mounts(mount))
        facts = _with_trained_weights(facts, manifest.spec, parse_mounts(mount))
    else:
        with connection.files(mount, manifest.namespace) as access:
            source, _ = with_jobs_resolved(manifest.spec, access)
            facts = access.reading(lambda claims: facts_of_named_models(source, claims))
            if read_data:
                facts = _with_data(facts, manifest.name, source, access)
            facts = access.reading(partial(_with_trained_weights, facts, source))
    spec, limits = found.spec, found.limits
    planned = plan_job(
        spec, facts, found.fleet, limits.volumes, single_node_claim=limits.single_node_claim, queue=limits.queue
    )
    planned = completed_plan(planned, spec, facts, found.settings, found.rules, found.output_capacity)
    if output == Format.TEXT:
        _print_plan(planned, spec)
    else:
        emit(planned.to_wire(), output)


def _with_data(models: "NamedModelFacts", name: str, spec: "FineTuneJobSpec", access: "FileAccess") -> "Facts":
    """Tokenizes the data, and returns the facts that the prepare pod would report."""
    from finetune_api.assignment import Assignment
    from finetune_api.facts import Facts
    from finetune_trainer.checks.data import check_data

    print_trainer_notes()
    report = access.reading(lambda claims: check_data(Assignment(name=name, spec=spec, claims=claims), samples=0))
    for warning in report.facts.warnings:
        print_warning(warning)
    return Facts(model=models.model, teacher=models.teacher, reward_models=models.reward_models, data=report.facts)


def _with_trained_weights(
    facts: "NamedModelFacts", spec: "FineTuneJobSpec", claims: Mapping[str, str]
) -> "NamedModelFacts":
    """Counts the trained weights. That needs torch, so without --read-data it is done only where it matters much."""
    from finetune_api.facts import Facts

    matters = spec.selects_weights or spec.model.config_overrides or facts.model.adapter_rank
    if not (matters or isinstance(facts, Facts)):
        return facts
    from finetune_trainer.checks.model_preview import facts_for_job

    has_images = isinstance(facts, Facts) and facts.data.images is not None
    return facts.model_copy(update={"model": facts_for_job(spec, claims, facts.model, has_images=has_images)})


def _from_file(manifest: "Manifest", nodes_file: "Path") -> _PlanInputs:
    from finetune_cli.cluster.inventory import fleet_from_file
    from finetune_operator.inputs import settings as chart
    from finetune_operator.inputs.namespace_rules import NamespaceRules
    from finetune_operator.placement import Limits

    return _PlanInputs(manifest.spec, fleet_from_file(nodes_file), Limits(), chart.Settings(), NamespaceRules())


def _from_cluster(manifest: "Manifest", cluster: "ClusterClient") -> _PlanInputs:
    from finetune_cli.cluster.inventory import find_queue, fleet_from_cluster, operator_settings, storage_limits
    from finetune_client.namespace_rules import namespace_rules
    from finetune_operator.inputs.defaults import with_defaults
    from finetune_operator.inputs.records import KUEUE_QUEUE
    from finetune_operator.placement import Limits

    settings = operator_settings(cluster)
    defaults = settings.defaults_in(cluster.namespace)
    spec = with_defaults(manifest.spec, defaults.pod, defaults.cache_uri)
    labels = ((manifest.document.get("metadata") or {}).get("labels") or {}) | spec.pod.labels
    queue = find_queue(cluster, labels.get(KUEUE_QUEUE, defaults.queue))
    fleet, storage = fleet_from_cluster(cluster, settings), storage_limits(cluster, spec)
    limits = Limits(storage.volumes, storage.single_node_claim, queue)
    return _PlanInputs(spec, fleet, limits, settings, namespace_rules(cluster), storage.output_capacity)


def _print_plan(planned: "Plan", spec: "FineTuneJobSpec") -> None:
    from finetune_operator.placement.quantities import size_text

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
            "Expert parallel": planned.expert_parallel if planned.expert_parallel > 1 else None,
            "Micro-batch": f"{planned.micro_batch_tokens:,} tokens",
            "Activation checkpointing": None if spec.training.only_evaluates else _checkpointing(planned),
            "Generation batch": f"{planned.sampling.batch_tokens:,} tokens" if planned.sampling else None,
            "Each pod requests": _requests(planned, spec),
            "Output needs": size_text(planned.storage.total_bytes) if planned.storage else None,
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
    return f"{time} and {estimate.gpu_hours:,g} GPU-hours, for {estimate.basis}"
