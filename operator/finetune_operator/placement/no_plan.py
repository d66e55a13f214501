"""Explains why a job has no plan, and distinguishes temporary causes from permanent ones."""

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_operator.placement.allocations import NodeSizes
from finetune_operator.placement.candidates import PoolSurvey, allocations_on
from finetune_operator.placement.fitting import fit
from finetune_operator.placement.pools import NodeConstraints, Pool
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.selectors import term_for_labels

_ANY_NUMBER_OF_NODES = 8192


class NodesUnavailable(JobError):
    """The cluster has nodes that would hold the job, but the job cannot have them now."""


def why_no_plan(found: PoolSurvey, request: SizingRequest) -> JobError:
    """Returns the error for a job without a plan.

    Its reason is NoMatchingNodes if nodes that recover or are added could hold the job. Any other reason is permanent.
    """
    if any(_fits(request, pool, _all_nodes(request, pool)) for pool in found.suitable):
        return NodesUnavailable(*found.no_match().args)
    for _, refusal in found.refusals:
        if refusal.reason == Reason.GPU_OUT_OF_MEMORY:
            return refusal
    too_large = any(refusal.reason == Reason.DOES_NOT_FIT for _, refusal in found.refusals)
    lacks_a_gpu_model = len(set(found.suitable.values())) < len(request.spec.resources.gpu_models or ())
    if not too_large or lacks_a_gpu_model or any(_could_fit_with_more_nodes(request, pool) for pool in found.suitable):
        return found.no_match()
    return found.no_match(Reason.DOES_NOT_FIT)


def why_not_on_one_node(found: PoolSurvey, request: SizingRequest, claim: str, nodes: int) -> JobError:
    """Returns the error for a job with a ReadWriteOnce claim that fits only on several nodes."""
    error = storage_not_shared_error(claim, nodes)
    for pool in found.suitable:
        largest = tuple((size, 1) for size, _ in _all_nodes(request, pool)[:1])
        if _fits(request, pool, largest):
            return NodesUnavailable(
                Reason.NO_MATCHING_NODES, f"{pool}: none is usable now. On other nodes {error.message}", error.field
            )
    return error


def storage_not_shared_error(claim: str, nodes: int) -> JobError:
    message = (
        f"the job needs {nodes} nodes, but only one can mount the claim {claim}; "
        "use a ReadWriteMany claim or s3://, or make the job fit one node"
    )
    return JobError(Reason.STORAGE_NOT_SHARED, message, "spec.resources.nodes")


def _could_fit_with_more_nodes(request: SizingRequest, pool: Pool) -> bool:
    if pool.kind.gpu and pool.kind.gpu.memory is None:
        return True  # A labeller may yet report more memory than is assumed.
    grown = tuple((size, _ANY_NUMBER_OF_NODES) for size, _ in _all_nodes(request, pool)[:1])
    return _fits(request, pool, grown)


def _all_nodes(request: SizingRequest, pool: Pool) -> NodeSizes:
    return pool.select(NodeConstraints(selector=term_for_labels(request.spec.pod.node_selector), any_state=True)).sizes


def _fits(request: SizingRequest, pool: Pool, sizes: NodeSizes) -> bool:
    allocations = allocations_on(pool.kind.gpu, sizes, request.spec)
    if not allocations:
        return False
    try:
        fit(request, pool.kind.gpu, allocations)
    except JobError:
        return False
    return True
