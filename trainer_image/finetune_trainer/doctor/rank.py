"""One rank of `finetune doctor`. The first rank saves the findings after every check."""

from finetune_api.process import prepare_process

if __name__ == "__main__":
    prepare_process()  # This comes first, because the imports below create most of the objects.

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from finetune_api.kernels import has_fp8
from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import Axis, join_ranks
from finetune_trainer.checks.grouped_matmul import check_grouped_matmul
from finetune_trainer.checks.kernel_choice import ADAPTERS, is_installed
from finetune_trainer.checks.quantized import check_quantization
from finetune_trainer.doctor import device_checks, training_checks
from finetune_trainer.doctor.results import CheckResult, DoctorJobs, Findings
from finetune_trainer.kernels.fp8_check import check_fp8
from finetune_trainer.model.patches import rocm_sdpa
from finetune_trainer.model.transforms.fusing import fusions_for

logger = logging.getLogger(__name__)

_LLAMA_UP_PROJECTION = (14336, 4096)
_MAX_MEMORY_RATIO = 1.1
"""The factor by which peak memory may exceed the estimate. The planner keeps a larger margin than this."""


class _Examination:
    def __init__(self, folder: Path, world: Axis) -> None:
        self._folder = folder
        self._world = world
        self._findings = Findings()

    def check(self, name: str, run: Callable[[], str | None]) -> None:
        """Runs one check on every rank and records the result. Any exception counts as a failure.

        `run` returns a description, or None if there was nothing to check.
        """
        self.record(running=name)
        try:
            detail, passed = run(), True
        except CheckFailed as failure:
            detail, passed = str(failure), False
        except Exception as error:
            logger.exception("The check %s raised an error", name)
            detail, passed = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", False
        results = self._world.all_gather(
            None if detail is None else CheckResult(name=name, passed=passed, detail=detail)
        )
        failed = [result for result in results if result and not result.passed]
        if result := (failed or results)[0]:
            self.record(checks=[*self._findings.checks, result])

    def attention(self, name: str, check: Callable[[], str]) -> str | None:
        if is_installed(name):
            return check()
        self.record(not_installed=[*self._findings.not_installed, name])
        return None

    def speed(self, jobs: DoctorJobs) -> str:
        assert jobs.speed.plan is not None
        speed = training_checks.measure_speed(jobs.speed)
        estimate = jobs.speed.plan.estimated_memory_bytes
        self.record(
            tokens_per_second=speed.tokens_per_second,
            mfu=speed.mfu,
            peak_memory_bytes=speed.peak_memory_bytes,
            estimated_memory_bytes=estimate,
        )
        # On CPU the peak is the whole process's, which the estimate of its tensors does not try to match.
        if jobs.speed.plan.vendor != "cpu" and estimate and speed.peak_memory_bytes > _MAX_MEMORY_RATIO * estimate:
            raise CheckFailed(
                f"the peak is {speed.peak_memory_bytes / estimate:.0%} of the estimate; {speed.description}"
            )
        return speed.description

    def record(self, **fields: Any) -> None:
        self._findings = self._findings.model_copy(update=fields)
        if self._world.rank == 0:
            self._findings.save(self._folder)


def main(folder: Path) -> None:
    jobs = DoctorJobs.model_validate_json((folder / "jobs.json").read_bytes())
    plan = jobs.full.plan
    assert plan is not None
    mesh = join_ranks(plan, on_cpu=plan.vendor == "cpu")
    device, dtype = mesh.device, DTYPES[plan.base_precision]
    examination = _Examination(folder, mesh.world)

    if mesh.world.size > 1:
        examination.check("collectives", partial(device_checks.check_collectives, mesh))
    if rocm_sdpa.applies(mesh.world.size):
        rocm_sdpa.apply()  # SDPA is tested with the back end that would train.
    for name in ADAPTERS:
        if device_checks.serves(name, device, dtype):
            check = partial(device_checks.check_attention, name, device, dtype)
            examination.check(f"attention {name}", partial(examination.attention, name, check))
    for fusion in fusions_for(device, dtype):
        for own in (fusion, *fusion.rivals):
            examination.check(f"fused {own.name}", partial(device_checks.check_fusion, own, device, dtype))
    examination.check("4-bit weights", partial(check_quantization, "nf4", device, dtype))
    examination.check("8-bit weights", partial(check_quantization, "int8", device, dtype))
    if plan.architecture and has_fp8(plan.architecture):
        examination.check("FP8 matmuls", partial(check_fp8, _LLAMA_UP_PROJECTION, device))
    examination.check("experts", partial(check_grouped_matmul, device, dtype))
    examination.check("recurrent layers", partial(training_checks.check_recurrent_kernels, jobs.full, mesh))
    examination.check("full fine-tuning", partial(training_checks.check_steps, jobs.full))
    examination.check("LoRA", partial(training_checks.check_steps, jobs.lora))
    examination.check("checkpoint and resume", partial(training_checks.check_resume, jobs.full))
    examination.check("speed and memory", partial(examination.speed, jobs))
    examination.record(running=None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
