"""The pod that compares a job with what its output holds. It has the volumes and variables of the job's prepare pod."""

import time

from pydantic import ValidationError

from finetune_api.errors import ClusterError
from finetune_api.output_choice import OutputAnswer, OutputQuestion
from finetune_api.plan import PodPlacement
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus
from finetune_client.cluster import POLL_SECONDS, ClusterClient, Object
from finetune_client.files.pod import GPU_TOLERATIONS, required_settings, running_pod
from finetune_client.namespace_rules import namespace_rules
from finetune_operator.inputs.defaults import with_defaults
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.parents import with_parent
from finetune_operator.inputs.settings import Settings
from finetune_operator.manifests.children import without_trainer_keys
from finetune_operator.manifests.pod import assignment_for, prepare_pod_spec

_COMMAND = ["python", "-m", "finetune_trainer.launch.output_choice"]


def ask_pod(
    cluster: ClusterClient, name: str, spec: FineTuneJobSpec, question: OutputQuestion, known: FineTuneJobStatus
) -> OutputAnswer:
    """Runs a pod that compares the job with its output, and returns the pod's answer.

    `known` holds what the operator would add to the spec: other jobs' outputs, the model cache and further claims.
    """
    settings = required_settings(cluster)
    defaults = settings.defaults_in(cluster.namespace)
    spec = with_defaults(spec, defaults.pod, known.model_cache_uri or defaults.cache_uri)
    # Network policies and workload identity go by a pod's labels and annotations.
    metadata = {
        "labels": without_trainer_keys(spec.pod.labels),
        "annotations": without_trainer_keys(spec.pod.annotations),
    }
    rules = namespace_rules(cluster)
    while True:
        body = _pod_spec(name, with_parent(spec, known), question, settings, cluster.namespace, rules)
        with running_pod(cluster, body, metadata, f"compare {name} with {spec.output.uri}", may_end=True) as pod:
            answer = _answer_of(cluster, pod)
        claim, mounted = answer.failure.claim if answer.failure else None, known.base_claims or []
        if claim is None or claim in mounted:
            return answer
        # The model is an adapter or a checkpoint, and its base is stored on another claim.
        known = known.model_copy(update={"base_claims": [*mounted, claim]})


def _pod_spec(
    name: str,
    spec: FineTuneJobSpec,
    question: OutputQuestion,
    settings: Settings,
    namespace: str,
    rules: NamespaceRules,
) -> Object:
    assignment = assignment_for(name, "submit", spec, grace_seconds=0)
    body = prepare_pod_spec(spec, assignment, PodPlacement(), settings, namespace, rules)
    # Kubernetes would expand $(NAME) in an argument.
    body["containers"][0]["command"] = [*_COMMAND, question.model_dump_json().replace("$", "\\u0024")]
    return body | {"tolerations": [*GPU_TOLERATIONS, *body["tolerations"]]}


def _answer_of(cluster: ClusterClient, pod: str) -> OutputAnswer:
    while True:
        status = cluster.call(cluster.core.read_namespaced_pod, pod, cluster.namespace)["status"]
        states = (entry["state"] for entry in status.get("containerStatuses", ()))
        ended: Object | None = next((state["terminated"] for state in states if "terminated" in state), None)
        if ended or status.get("phase") == "Failed":
            break
        time.sleep(POLL_SECONDS)
    notice = ended or status
    try:
        return OutputAnswer.model_validate_json(notice.get("message", ""), extra="ignore")
    except ValidationError as error:
        why = ": ".join(filter(None, (notice.get("reason"), notice.get("message", "").strip()[-800:])))
        raise ClusterError(f"the pod {pod} gave no answer ({why})", 0) from error
