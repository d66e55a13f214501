"""Times one all-reduce across the nodes before step 1, and names the network that carried it."""

import logging
import time

import torch

from finetune_api.plan import Plan
from finetune_api.progress import NetworkReport
from finetune_trainer.base import nccl
from finetune_trainer.base.mesh import Mesh

_GPU_FLOATS = 2**26
_CPU_FLOATS = 2**20
_RDMA_UNUSED = (
    "The ranks fell back to TCP sockets, although the plan has a fast network. Check the pod's RDMA devices, the "
    "image's libraries and the chart's gpus.networks. NCCL_DEBUG=INFO in spec.pod.env logs the cause."
)
_NO_RDMA = (
    "The nodes communicate over TCP sockets, at perhaps a tenth of the speed of RDMA. Install an RDMA or EFA device "
    "plugin, set the chart's gpus.networks, or make the job fit one node."
)

logger = logging.getLogger(__name__)


def check_network(mesh: Mesh, plan: Plan) -> NetworkReport | None:
    """Collective. Returns the network's transport and bandwidth, or None for a job on one node."""
    if plan.nodes == 1:
        return None
    on_cpu = mesh.device.type == "cpu"
    bandwidth = bus_bandwidth(mesh, _CPU_FLOATS if on_cpu else _GPU_FLOATS)
    findings = mesh.world.all_gather(("gloo" if on_cpu else nccl.own_transport(), nccl.memlock_warning(plan.network)))
    transports = sorted({transport for transport, _ in findings if transport})
    warnings = [warning for _, warning in findings if warning][:1]
    if plan.vendor != "cpu" and {nccl.SOCKETS, "gloo"}.intersection(transports):
        warnings.append(_RDMA_UNUSED if plan.network == "rdma" else _NO_RDMA)
    report = NetworkReport(
        transport=" and ".join(transports)[:64] or "unknown",
        gigabytes_per_second=float(f"{bandwidth / 1e9:.3g}"),
        warnings=warnings,
    )
    logger.info("An all-reduce over %s ran at %s GB/s", report.transport, report.gigabytes_per_second)
    for warning in warnings if mesh.world.rank == 0 else ():
        logger.warning("%s", warning)
    return report


def bus_bandwidth(mesh: Mesh, floats: int) -> float:
    """Returns the bus bandwidth of an all-reduce over all ranks in bytes per second, as nccl-tests defines it."""
    world, tensor = mesh.world, torch.zeros(floats, device=mesh.device)
    # The first all-reduce opens the connections and lines the ranks up. Reading a result waits for the device.
    float(world.sum_(tensor)[0])
    started = time.perf_counter()
    float(world.sum_(tensor)[0])
    seconds = time.perf_counter() - started
    return tensor.nbytes * 2 * (world.size - 1) / world.size / seconds
