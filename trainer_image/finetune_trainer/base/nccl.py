"""Learns from NCCL's log which network it uses, and whether the pod may lock the memory that RDMA needs.

NCCL falls back to sockets without a warning: it names its network only at the level INFO.
"""

import os
import re
import resource
from pathlib import Path

SOCKETS = "Socket"

_LOG_VARIABLE = "NCCL_DEBUG_FILE"
_LOG_NAME = "nccl.%p.log"
_QUIET_LEVELS = ("", "NONE", "VERSION", "WARN")
_MIN_LOCKED_BYTES = 2**30


def logging_environment(folder: Path) -> dict[str, str]:
    """Returns variables that send each rank's NCCL log to `folder`, unless the user has configured that log."""
    if _LOG_VARIABLE in os.environ or os.environ.get("NCCL_DEBUG", "").upper() not in _QUIET_LEVELS:
        return {}
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", _LOG_VARIABLE: str(folder / _LOG_NAME)}


def logged_warnings(folder: Path) -> list[str]:
    """Returns the warnings from NCCL's log files, where the user would not otherwise see them."""
    logs = (path.read_text(errors="replace") for path in sorted(folder.glob(_LOG_NAME.replace("%p", "*"))))
    return [line for log in logs for line in log.splitlines() if "NCCL WARN" in line]


def own_transport() -> str | None:
    """Returns the network that NCCL uses in this process, or None if its log does not say.

    Call it after the first collective.
    """
    path = Path(os.environ.get(_LOG_VARIABLE, "").replace("%p", str(os.getpid())))
    return transport_in(path.read_text(errors="replace")) if path.is_file() else None


def transport_in(log: str) -> str | None:
    if "MNNVL 1 cliqueId" in log and " via NET/" not in log:
        return "NVLink"
    network = re.search(r"Using network (.+)", log)
    if network is None:
        return None
    provider = re.search(r"Selected [Pp]rovider is ([\w;]+)", log)
    # AWS's plugin also loads without an EFA device, and then runs over libfabric's own sockets.
    if "Libfabric" in network[1] and provider and provider[1].startswith(("tcp", "sockets")):
        return SOCKETS
    return network[1].strip()


def raise_memlock_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def memlock_warning(network: str | None) -> str | None:
    """Returns a warning if the plan's `network` is RDMA and the memlock limit is too low for it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if network != "rdma" or limit == resource.RLIM_INFINITY or limit >= _MIN_LOCKED_BYTES:
        return None
    return (
        f"The pod may lock only {limit / 2**20:g} MiB of memory (memlock), which is too little for RDMA. "
        "Set LimitMEMLOCK=infinity in the systemd unit of the nodes' container runtime, and restart the runtime."
    )
