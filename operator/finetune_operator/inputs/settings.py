"""What the chart configures. Its values.yaml describes each setting."""

from typing import Any, Literal

from pydantic import Field

from finetune_api.base import ApiModel
from finetune_api.spec.pod import PodResources, Reference
from finetune_operator.inputs.defaults import JobDefaults
from finetune_operator.placement import PlacementSettings

USUAL_GRACE_SECONDS = 120


class SecuritySettings(ApiModel):
    allow_remote_code: bool = True
    allow_grader_code: bool | None = None
    """Unless it is set, it follows `allow_remote_code`, so a cluster that forbids users' code still does so."""
    allow_custom_images: bool = True
    allowed_service_accounts: list[str] = []
    allowed_host_paths: list[str] = []


class TrainerSettings(ApiModel):
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[Reference] = []
    pod_security_context: dict[str, Any] = {}
    prepare_resources: PodResources = PodResources()
    train_on_cpu: bool = False


class TimingSettings(ApiModel):
    """Every value is in seconds."""

    grace_period: int | None = Field(default=None, ge=1)
    """The termination grace period. By default each plan chooses its own."""
    node_loss: int = Field(default=10, ge=0)
    settle: int = Field(default=70, ge=0)
    backoff: int = Field(default=10, ge=0)
    replan: int = Field(default=30, ge=1)
    partly_scheduled: int = Field(default=120, ge=1)
    node_boot: int = Field(default=900, ge=1)
    container_start: int = Field(default=600, ge=1)
    resize: int = Field(default=300, ge=1)
    progress: int = Field(default=5, ge=1)


class Settings(ApiModel):
    namespaces: list[str] = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    security: SecuritySettings = SecuritySettings()
    submitter_policy: str | None = None
    """The name of the admission policy and binding that check a job's submitter. Without it, none is recorded."""
    trainer: TrainerSettings = TrainerSettings()
    timing: TimingSettings = TimingSettings()
    max_setbacks: int = Field(default=20, ge=1)
    placement: PlacementSettings = PlacementSettings()
    defaults: JobDefaults = JobDefaults()
    namespace_defaults: dict[str, JobDefaults] = {}

    def defaults_in(self, namespace: str) -> JobDefaults:
        own = self.namespace_defaults.get(namespace)
        return own.over(self.defaults) if own else self.defaults
