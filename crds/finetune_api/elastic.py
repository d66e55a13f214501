"""The part of the status in which a job with resources.maxGpus keeps its sizes and the state of a resize."""

from pydantic import AwareDatetime, Field

from finetune_api.base import ApiModel


class Size(ApiModel):
    """A number of GPUs on which the job can run."""

    gpus: int = Field(ge=1)
    """The number of GPUs."""
    nodes: int = Field(ge=1)
    """The number of nodes that they are spread over."""
    speedup: float = Field(gt=0)
    """The estimated speed, as a multiple of the smallest size's."""

    @property
    def per_node(self) -> int:
        return self.gpus // self.nodes


class Resize(ApiModel):
    """The latest change of size, which may still be in progress."""

    attempt: int
    """The number of the attempt that ends for it."""
    from_gpus: int
    """The number of GPUs of that attempt."""
    to: Size
    message: str
    """Why the size changes."""
    step: int = 0
    """The last step that the attempt had reported. If the next one resumes from before it, the save has failed."""
    hold_until: AwareDatetime | None = None
    """Jobs that could take the GPUs wait until this time at most. It is absent once the new pods have their nodes."""
    shares_quota: bool = False
    """Whether the namespace has a ResourceQuota, so that its other jobs wait even if many nodes are free."""

    @property
    def grows(self) -> bool:
        return self.to.gpus > self.from_gpus


class ElasticStatus(ApiModel):
    """The sizes of a job that has resources.maxGpus, and its progress from one to another."""

    sizes: list[Size] = []
    """The sizes that the job may take in its pool, smallest first. Each is clearly faster than the one before it."""
    listed_in_attempt: int = 0
    """The number of the attempt in which the sizes were listed."""
    reachable_gpus: int = 0
    """The most GPUs that maxGpus, the nodes and the queue allowed then. The sizes are listed again when it changes."""
    message: str | None = None
    """Why the job runs on fewer than maxGpus."""
    room_since: AwareDatetime | None = None
    """Since when a larger size has had room without a break."""
    resize: Resize | None = None
    resizes: int = 0
    """How often the job has stopped to change its size. These count neither as restarts nor as disruptions."""
    setbacks: int = 0
    """Consecutive times that growing has failed or was soon undone. Each doubles the wait before the job grows."""
    lost_steps: bool = False
    """Whether the checkpoint of a resize was not saved. The job then grows no more, since that could happen again."""
    out_of_memory_gpus: int | None = None
    """The smallest size at which the job ran out of memory after it had grown. It stays below that size."""
