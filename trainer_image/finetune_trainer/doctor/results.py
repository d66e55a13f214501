"""What the doctor's ranks are given, and what they find. Both pass through files in a scratch folder."""

from pathlib import Path
from typing import Self

from finetune_api.assignment import Assignment
from finetune_api.base import ApiModel


class DoctorJobs(ApiModel):
    """Prepared and planned jobs on random models."""

    full: Assignment
    lora: Assignment
    speed: Assignment


class CheckResult(ApiModel):
    name: str
    passed: bool
    detail: str


class Findings(ApiModel):
    checks: list[CheckResult] = []
    not_installed: list[str] = []
    """The attention kernels that this device supports but that are not installed."""
    tokens_per_second: float | None = None
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    estimated_memory_bytes: int | None = None
    running: str | None = "start"
    """The check in progress, which is the one to blame if the ranks crash or hang."""

    def save(self, folder: Path) -> None:
        draft = folder / "findings.draft"
        draft.write_text(self.model_dump_json())
        draft.replace(folder / "findings.json")

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / "findings.json").read_bytes())
