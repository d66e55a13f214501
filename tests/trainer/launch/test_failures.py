import errno
import signal

import pytest
import torch
from botocore.exceptions import ClientError, EndpointConnectionError

from finetune_api.errors import JobError
from finetune_api.outcome import MAX_OUTCOME_BYTES, Failure, Outcome
from finetune_api.progress import Progress, RuntimeReport
from finetune_api.reasons import Reason
from finetune_trainer.launch.failures import RankExit, describe, describe_exit
from finetune_trainer.launch.node import combine


def caused_by(cause):
    error = RuntimeError("the library's own words")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "reason", "field"),
    [
        (
            torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"),
            Reason.GPU_OUT_OF_MEMORY,
            "spec.resources.gpus",
        ),
        (
            torch.OutOfMemoryError("HIP out of memory. Tried to allocate"),
            Reason.GPU_OUT_OF_MEMORY,
            "spec.resources.gpus",
        ),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), Reason.GPU_OUT_OF_MEMORY, "spec.resources.gpus"),
        (MemoryError(), Reason.HOST_OUT_OF_MEMORY, "spec.pod.resources"),
        (OSError(errno.ENOSPC, "full"), Reason.DISK_FULL, "spec.output.uri"),
        (caused_by(OSError(errno.EDQUOT, "quota")), Reason.DISK_FULL, "spec.output.uri"),
        (OSError(errno.EROFS, "read-only"), Reason.OUTPUT_NOT_WRITABLE, "spec.output.uri"),
        (OSError(errno.ESTALE, "stale handle"), Reason.STORAGE_UNAVAILABLE, "spec.output.uri"),
        (EndpointConnectionError(endpoint_url="http://127.0.0.1"), Reason.STORAGE_UNAVAILABLE, "spec.output.uri"),
        (RuntimeError("Connection closed by peer [10.0.0.2]:1"), Reason.PEER_LOST, None),
        (torch.distributed.DistNetworkError("failed to recv"), Reason.PEER_LOST, None),
        (caused_by(JobError(Reason.DATASET_INVALID, "bad", "spec.dataset")), Reason.DATASET_INVALID, "spec.dataset"),
        (ZeroDivisionError("division by zero"), Reason.CRASHED, None),
    ],
)
def test_an_error_gets_its_reason_and_field(error, reason, field):
    failure = describe(error, "stepping", rank=3)
    assert (failure.reason, failure.field, failure.rank) == (reason, field, 3)


@pytest.mark.parametrize(("code", "seconds"), [("SlowDown", 300), ("429", 300), ("InternalError", None)])
def test_only_a_rate_limit_of_a_bucket_says_when_to_try_again(code, seconds):
    failure = describe(caused_by(ClientError({"Error": {"Code": code}}, "PutObject")), "saving")
    assert (failure.reason, failure.retry_after_seconds) == (Reason.STORAGE_UNAVAILABLE, seconds)


NCCL_ERROR = (
    "NCCL error in: NCCLUtils.cpp:93, unhandled cuda error (run with NCCL_DEBUG=INFO for details)\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)


@pytest.mark.parametrize(
    "text",
    [
        NCCL_ERROR + "Cuda failure 'out of memory'",
        NCCL_ERROR + "Cuda failure 2 'out of memory'",
        NCCL_ERROR + "Failed to CUDA calloc 10485760 bytes",
        NCCL_ERROR + "Failed to CUDA calloc async 608 bytes",
        NCCL_ERROR + "Failed to CUDA malloc 2097152 bytes",
        NCCL_ERROR + "HIP failure 'out of memory'",
        NCCL_ERROR + "HIP failure 'out of memory' at alloc.h:80",
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call",
        "HIP error: out of memory",
        "CUDA driver error: out of memory",
        "Allocation on device 0 would exceed allowed memory. (out of memory)",
        "CUDA_ERROR_OUT_OF_MEMORY (error code: 2)",
    ],
)
def test_each_librarys_wording_of_a_gpu_oom_is_recognized(text):
    assert describe(caused_by(RuntimeError(text)), "stepping").reason == Reason.GPU_OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (NCCL_ERROR + "Failed to CUDA host alloc 4096 bytes", Reason.HOST_OUT_OF_MEMORY),
        (NCCL_ERROR + "Cuda failure 'invalid argument'", Reason.CRASHED),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", Reason.CRASHED),
    ],
)
def test_errors_that_a_leaner_plan_would_not_cure_are_no_gpu_oom(text, reason):
    assert describe(RuntimeError(text), "stepping").reason == reason


def test_a_real_failed_allocation_is_host_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert describe(caught.value, "loading").reason == Reason.HOST_OUT_OF_MEMORY


def test_sigkill_means_host_memory_only_when_the_kernel_counted_a_kill():
    assert describe_exit(RankExit(1, -signal.SIGKILL, 0), out_of_memory=True).reason == Reason.HOST_OUT_OF_MEMORY
    assert describe_exit(RankExit(1, -signal.SIGKILL, 0), out_of_memory=False).reason == Reason.CRASHED


def failure(reason, rank, time):
    return Failure(reason=reason, message="m", rank=rank, unix_time=time)


def failed(reason, rank, time):
    return Outcome(result="failed", failure=failure(reason, rank, time))


def test_the_first_real_error_wins_over_an_earlier_lost_peer():
    outcomes = {
        0: failed(Reason.PEER_LOST, 0, 10),
        1: failed(Reason.CRASHED, 1, 12),
        2: failed(Reason.GPU_OUT_OF_MEMORY, 2, 11),
    }
    assert combine(outcomes, [], None, stopping=False).failure.rank == 2


@pytest.mark.parametrize(("died_at", "reason"), [(100, Reason.CRASHED), (130, Reason.PEER_LOST)])
def test_a_silent_death_is_the_cause_unless_it_came_later(died_at, reason):
    outcome = combine(
        {0: failed(Reason.PEER_LOST, 0, 100)}, [failure(Reason.CRASHED, 1, died_at)], None, stopping=False
    )
    assert outcome.failure.reason == reason


def test_a_stop_excuses_a_lost_peer_but_not_a_real_error():
    assert combine({0: failed(Reason.PEER_LOST, 0, 1)}, [], None, stopping=True).result == "interrupted"
    assert combine({0: failed(Reason.DISK_FULL, 0, 1)}, [], None, stopping=True).result == "failed"


def test_a_long_outcome_is_cut_to_fit_and_keeps_its_reason():
    runtime = RuntimeReport(attention="sdpa", patches=["p" * 64] * 16, notes=["語" * 300] * 5)
    long = Failure(reason=Reason.CRASHED, message="start " + '"語' * 9000, field="spec.pod", rank=7)
    message = Outcome(result="failed", progress=Progress(runtime=runtime), failure=long).to_message()
    assert len(message) <= MAX_OUTCOME_BYTES
    kept = Outcome.model_validate_json(message).failure
    assert (kept.reason, kept.field, kept.rank, kept.message[:6]) == (Reason.CRASHED, "spec.pod", 7, "start ")
