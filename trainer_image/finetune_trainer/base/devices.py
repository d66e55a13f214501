"""The device that a rank computes on, and the types that it computes in."""

import grp
import os
from pathlib import Path

import torch

from finetune_api.errors import JobError
from finetune_api.kernels import CPU
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import Precision

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DEVICE_FOLDER = Path("/dev")


def select_gpu(plan: Plan) -> torch.device:
    """Makes the GPU of this rank's LOCAL_RANK the current one."""
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < plan.processes_per_node:
        advice = device_access_problem() or (
            "Check the node's driver, the runtime class, and that the image is built for this vendor."
        )
        raise JobError(
            Reason.GPU_NOT_FOUND,
            f"The plan gives this pod {plan.processes_per_node} {plan.vendor} GPU(s), but torch {torch.__version__} "
            f"sees {found}. {advice}",
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


def device_access_problem() -> str | None:
    """Returns advice on the groups that this process lacks to open the GPU's device files, or None.

    AMD's device files usually belong to the group `render`.
    """
    files = [*DEVICE_FOLDER.glob("kfd"), *DEVICE_FOLDER.glob("nvidiactl")]
    if DEVICE_FOLDER / "kfd" in files:
        files += sorted(DEVICE_FOLDER.glob("dri/renderD*"))
    closed = [file for file in files if not os.access(file, os.R_OK | os.W_OK)]
    if not closed:
        return None
    group_ids = sorted({file.stat().st_gid for file in closed})
    names = {group.gr_gid: f"{group.gr_gid} ({group.gr_name})" for group in grp.getgrall()}
    groups = " and ".join(names.get(group_id, str(group_id)) for group_id in group_ids)
    return (
        f"User {os.getuid()} may not open {closed[0]} without group {groups}. Set the chart's "
        f"trainer.podSecurityContext.supplementalGroups to {group_ids}, or outside a cluster add the user to it."
    )


def gpu_architecture_of(device: torch.device) -> str:
    """Returns the name of the device's architecture, such as sm_90 or gfx942."""
    if device.type == "cpu":
        return CPU
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # MI300 reports capability 9, like Hopper.
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"
