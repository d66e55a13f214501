"""Completes the planner's plan with what the chart and the namespace decide. `finetune plan` does so too."""

import math

from finetune_api.errors import JobError
from finetune_api.facts import Facts, ModelFacts, NamedModelFacts
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.settings import USUAL_GRACE_SECONDS, Settings
from finetune_operator.manifests.admissible import admissible_resources
from finetune_operator.manifests.pod import requested_cores, train_resources
from finetune_operator.placement.disk import DISK_RESOURCE
from finetune_operator.placement.quantities import count, parse_quantity, size_text
from finetune_operator.placement.saving import with_space_warning

_MAX_GRACE_SECONDS = 3600
"""The longest default grace period. A node drain or a preempting job may have to wait for all of it."""


def completed_plan(
    plan: Plan,
    spec: FineTuneJobSpec,
    facts: NamedModelFacts | ModelFacts,
    settings: Settings,
    rules: NamespaceRules,
    output_capacity: int | None,
) -> Plan:
    """Returns the plan with resources that the namespace admits, a grace period and any disk-space warning.

    Raises JobError if the namespace could never admit all of the plan's pods.
    """
    plan = _with_admissible_resources(plan, spec, rules)
    _check_namespace_limits(plan, spec, rules)
    plan = _with_thread_count(plan, spec)
    plan = _with_grace_period(plan, settings.timing.grace_period)
    return with_space_warning(plan, spec, facts.output if isinstance(facts, Facts) else None, output_capacity)


def _with_admissible_resources(plan: Plan, spec: FineTuneJobSpec, rules: NamespaceRules) -> Plan:
    asked = spec.pod.resources
    planned = train_resources(asked, plan, plan.pod)
    fitted = admissible_resources(planned, asked, rules, spec.pod.priority_class_name, plan.nodes)
    requests, limits = (
        {name: amount for name, amount in fitted[kind].items() if amount != planned[kind].get(name)}
        for kind in ("requests", "limits")
    )
    if not (requests or limits):
        return plan
    changes = [f"requests {amount} of {name}" for name, amount in requests.items()]
    changes += [f"is limited to {amount} of {name}" for name, amount in limits.items()]
    fields = {"cpu": "cpu", "memory": "memory", DISK_RESOURCE: "ephemeral_storage"}
    pod = plan.pod.model_copy(update={fields[name]: requests[name] for name in requests} | {"limits": limits or None})
    reason = f"for the namespace's ResourceQuota or LimitRange, each pod {' and '.join(changes)}"
    return plan.model_copy(update={"pod": pod}).with_reason(reason)


def _with_thread_count(plan: Plan, spec: FineTuneJobSpec) -> Plan:
    """Adds the reason for a CPU job's thread count, which decides its speed."""
    cores = requested_cores(train_resources(spec.pod.resources, plan, plan.pod))
    if plan.vendor != "cpu" or cores is None:
        return plan
    if any(variable.name == "OMP_NUM_THREADS" for variable in spec.pod.env):
        return plan.with_reason("threads: as OMP_NUM_THREADS in pod.env says")
    return plan.with_reason(
        f"threads: {max(1, cores // plan.processes_per_node)} for each rank, from the pod's CPU request of "
        f"{plan.pod.cpu}; raise pod.resources.requests.cpu for more"
    )


def _check_namespace_limits(plan: Plan, spec: FineTuneJobSpec, rules: NamespaceRules) -> None:
    """Raises JobError if the pods exceed a LimitRange or the hard limit of a ResourceQuota.

    Otherwise the quota would admit some of the pods, which would hold their GPUs while they waited for the rest.
    """
    requests, limits = _pod_amounts(plan, spec)
    for name, amount in (requests | limits).items():
        if amount > (most := rules.bounds(name).most):
            problem = f"Each pod needs {_text(name, amount)} of {name}, and a LimitRange allows {_text(name, most)}."
            raise _refusal(problem, "LimitRange")
    needs = quota_needs(plan, spec)
    for quota in rules.quotas_for(spec.pod.priority_class_name):
        for key, hard in quota.hard.items():
            if round(needed := needs.get(key, 0), 3) > round(hard, 3):
                problem = f"For its {count(plan.nodes, 'pod')} the job needs {_text(key, needed)} of {key}"
                allowed = f"the ResourceQuota {quota.name} allows {_text(key, hard)}"
                raise _refusal(f"{problem}, and {allowed}.", "quota")


def _pod_amounts(plan: Plan, spec: FineTuneJobSpec) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the requests and the limits of one pod."""
    resources = train_resources(spec.pod.resources, plan, plan.pod)
    limits = {name: parse_quantity(amount) for name, amount in resources["limits"].items()}
    return limits | {name: parse_quantity(amount) for name, amount in resources["requests"].items()}, limits


def quota_needs(plan: Plan, spec: FineTuneJobSpec) -> dict[str, float]:
    """Returns what all of the plan's pods take from a ResourceQuota, by the quota's keys."""
    requests, limits = _pod_amounts(plan, spec)
    needs = {f"requests.{name}": amount for name, amount in requests.items()}
    needs |= {f"limits.{name}": amount for name, amount in limits.items()} | {"pods": 1, "count/pods": 1}
    if claim := plan.pod.gpu_claim:
        needs[gpu_quota_key(plan)] = claim.count
    return {key: plan.nodes * amount for key, amount in needs.items()}


def gpu_quota_key(plan: Plan) -> str:
    if claim := plan.pod.gpu_claim:
        return f"{claim.device_class_name}.deviceclass.resource.k8s.io/devices"
    return f"requests.{plan.resource_name}"


def _text(name: str, amount: float) -> str:
    return size_text(amount) if name.endswith(("memory", DISK_RESOURCE)) else f"{amount:g}"


def _refusal(problem: str, rule: str) -> JobError:
    message = f"{problem} Have the {rule} raised, or ask for less in spec.resources or spec.pod.resources."
    return JobError(Reason.ADMISSION_REFUSED, message, "spec.resources")


def _with_grace_period(plan: Plan, chosen: int | None) -> Plan:
    """Returns the plan with its termination grace period. `chosen` is the chart's value, if it sets one.

    The default allows twice the estimated time to stop, because an earlier save may still be running.
    """
    needed = plan.stop_seconds or 0
    grace = chosen or min(max(USUAL_GRACE_SECONDS, 60 * math.ceil(2 * needed / 60)), _MAX_GRACE_SECONDS)
    plan = plan.model_copy(update={"pod": plan.pod.model_copy(update={"grace_seconds": grace})})
    estimate = f"a step and its checkpoint take about {needed:,} s"
    if needed > grace:
        remedy = "raise or remove" if chosen else "set"
        message = (
            f"{estimate}, but the grace period is {grace:,} s, so a suspension or an eviction may lose the steps since "
            f"the last checkpoint; {remedy} the chart's timing.gracePeriod"
        )
        return plan.with_warning("ShortGracePeriod", message)
    if chosen is None and grace > USUAL_GRACE_SECONDS:
        return plan.with_reason(f"grace period: {grace:,} s, since {estimate}")
    return plan
