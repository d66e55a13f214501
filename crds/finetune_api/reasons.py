"""Every named cause for which a job waits, restarts or fails, or for which its result needs a look."""

from enum import StrEnum


class Reason(StrEnum):
    # The manifest and what it points to
    INVALID_SPEC = "InvalidSpec"
    FORBIDDEN = "Forbidden"
    DATASET_NOT_FOUND = "DatasetNotFound"
    DATASET_INVALID = "DatasetInvalid"
    MODEL_NOT_FOUND = "ModelNotFound"
    MODEL_UNSUPPORTED = "ModelUnsupported"
    ACCESS_DENIED = "AccessDenied"
    OUTPUT_CONFLICT = "OutputConflict"
    OUTPUT_NOT_WRITABLE = "OutputNotWritable"

    # The parent job, which spec.model.uri names
    WAITING_FOR_JOB = "WaitingForJob"
    PARENT_FAILED = "ParentFailed"

    # Placement
    NO_MATCHING_NODES = "NoMatchingNodes"
    DOES_NOT_FIT = "DoesNotFit"
    ATTENTION_UNSUPPORTED = "AttentionUnsupported"
    CLAIM_NOT_FOUND = "ClaimNotFound"
    STORAGE_NOT_SHARED = "StorageNotShared"

    # The cluster
    SECRET_NOT_FOUND = "SecretNotFound"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    UNSCHEDULABLE = "Unschedulable"
    ADMISSION_REFUSED = "AdmissionRefused"
    WAITING_FOR_QUEUE = "WaitingForQueue"
    VOLUME_NOT_MOUNTED = "VolumeNotMounted"
    CONTAINER_NOT_STARTED = "ContainerNotStarted"
    DEVICE_NOT_PREPARED = "DeviceNotPrepared"
    DISRUPTED = "Disrupted"
    DISK_PRESSURE = "DiskPressure"
    NODE_LOST = "NodeLost"
    INTERRUPTED = "Interrupted"
    RELEASED = "Released"
    RESIZED = "Resized"
    WAITING_FOR_RESIZE = "WaitingForResize"
    SUSPENDED = "Suspended"
    DEADLINE_EXCEEDED = "DeadlineExceeded"

    # Training
    GPU_NOT_FOUND = "GpuNotFound"
    KERNEL_CHECK_FAILED = "KernelCheckFailed"
    EXPORT_CHECK_FAILED = "ExportCheckFailed"
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
    HOST_OUT_OF_MEMORY = "HostOutOfMemory"
    DISK_FULL = "DiskFull"
    STORAGE_UNAVAILABLE = "StorageUnavailable"
    FILES_CHANGED = "FilesChanged"
    NON_FINITE_LOSS = "NonFiniteLoss"
    GRADER_FAILED = "GraderFailed"
    SAMPLER_MISMATCH = "SamplerMismatch"
    PEER_LOST = "PeerLost"
    STALLED = "Stalled"
    CRASHED = "Crashed"

    # Publishing
    PUBLISH_CONFLICT = "PublishConflict"
    PUBLISH_FAILED = "PublishFailed"

    # A warning about a job that has succeeded
    WORSE_THAN_BASE = "WorseThanBase"


BAD_INPUT = frozenset(
    {
        Reason.INVALID_SPEC,
        Reason.FORBIDDEN,
        Reason.DATASET_NOT_FOUND,
        Reason.DATASET_INVALID,
        Reason.MODEL_NOT_FOUND,
        Reason.MODEL_UNSUPPORTED,
        Reason.ACCESS_DENIED,
        Reason.OUTPUT_CONFLICT,
        Reason.OUTPUT_NOT_WRITABLE,
        Reason.PUBLISH_CONFLICT,
        Reason.NO_MATCHING_NODES,
        Reason.DOES_NOT_FIT,
        Reason.ATTENTION_UNSUPPORTED,
        Reason.CLAIM_NOT_FOUND,
        Reason.STORAGE_NOT_SHARED,
    }
)
"""The reasons for which the user has to change something before the job can run. The CLI exits 2 on these."""

NOT_RETRYABLE = BAD_INPUT | {
    Reason.GPU_NOT_FOUND,
    Reason.KERNEL_CHECK_FAILED,
    Reason.EXPORT_CHECK_FAILED,
    Reason.DISK_FULL,
    Reason.NON_FINITE_LOSS,
    Reason.GRADER_FAILED,
    Reason.SAMPLER_MISMATCH,
}
"""Failures that would happen again after a restart with the same plan."""
