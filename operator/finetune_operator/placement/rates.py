"""The assumed speeds of a device, its host and its links. None of these rates was measured on a GPU."""

from typing import Literal, NamedTuple

from finetune_api.kernels import cuda_capability
from finetune_api.spec.hardware import Precision
from finetune_operator.placement.labels import Gpu

Network = Literal["nvlink", "rdma", "tcp"]
"""The interconnect between nodes."""

FRACTION_OF_PEAK = 0.55
"""The fraction of a GPU's peak FLOP/s that matmuls and attention reach."""
_ASSUMED_TFLOPS = 100
_FLOPS_PER_BYTE = 250
"""Matmul speed over memory bandwidth. This is an H100's ratio, and most GPUs are within a factor of two of it."""
_FP32_SLOWDOWN = 15
"""How many times slower matmuls are in fp32, which does not use the tensor cores."""
_LAUNCH_SECONDS = 40e-6
"""The host's time in Python, autograd and the dispatcher for each kernel that it launches."""
_FRACTION_OF_LINK = 0.7
_PCIE_BYTES = 16e9
_RDMA_BYTES_PER_GPU = 25e9
_TCP_BYTES_PER_NODE = 2e9


class Rates(NamedTuple):
    """The speeds of one rank. `flops` and the byte counts are per second."""

    flops: float
    memory_bytes: float
    launch_seconds: float
    link_bytes: float
    """The bytes per second that one rank can send to the other ranks of its node."""
    network: Network
    grouped_matmul: bool
    """Whether one kernel multiplies by all of a layer's experts. Otherwise torch loops over them on the host."""

    def network_bytes(self, ranks_per_node: int) -> float:
        """Returns the bytes per second that a node with this many of the job's ranks can send to the other nodes."""
        if self.network == "tcp":
            return _TCP_BYTES_PER_NODE
        return ranks_per_node * (self.link_bytes if self.network == "nvlink" else _RDMA_BYTES_PER_GPU)


# A CPU has no kernel launch overhead. These rates only have to rank its layouts, because a CPU plan gets no time
# estimate.
_CPU = Rates(flops=2e11, memory_bytes=2e10, launch_seconds=0, link_bytes=1e9, network="tcp", grouped_matmul=True)


def rates_of(gpu: Gpu | None, precision: Precision, network: Network) -> Rates:
    if gpu is None:
        return _CPU
    flops = (gpu.tflops or _ASSUMED_TFLOPS) * 1e12 * FRACTION_OF_PEAK
    return Rates(
        flops=flops / _FP32_SLOWDOWN if precision == "fp32" else flops,
        memory_bytes=flops / _FLOPS_PER_BYTE,
        launch_seconds=_LAUNCH_SECONDS,
        link_bytes=gpu.link_gbps * 1e9 * _FRACTION_OF_LINK if gpu.link_gbps else _PCIE_BYTES,
        network=network,
        grouped_matmul=not 0 < cuda_capability(gpu.architecture) < 80,
    )
