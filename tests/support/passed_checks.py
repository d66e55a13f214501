"""Lets a forked rank on the CPU leave out a start-up check that an earlier one has passed with the same inputs.

Most tests train the same tiny model in one of a few ways, and the kernel's and the step's checks would be half their
time. Only a pass without notes is remembered. A test that patches anything may have planted a fault, so from then on it
shares results only with its own later jobs, until its next patch.
"""

import hashlib
import os
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

_OUTSIDE_THE_CHECKS = (
    "logging",
    "finetune_cli",
    "torch.distributed.elastic",
    *(f"finetune_trainer.{name}" for name in ("generation", "grading", "launch", "monitoring", "output", "rollouts")),
    *(f"finetune_trainer.training.{name}" for name in ("engine", "exporting", "held_out", "loop")),
)
"""Modules that the checks never call, and in which a patch therefore changes nothing for them."""
_UNUSED_PLAN_FIELDS = ("micro_batch_tokens", "sampling", "estimated_memory_bytes", "estimate", "storage", "reasons")
_UNUSED_MODEL_FIELDS = ("uri", "chat_template", "special_tokens")
_UNUSED_TRAINING_FIELDS = {"epochs", "max_steps", "batch_size", "tokens_per_step", "max_length", "shuffle"}
_UNUSED_TRAINING_FIELDS |= {"learning_rate", "schedule", "warmup_ratio", "max_grad_norm", "early_stopping_patience"}


class PassedChecks:
    """A pytest plugin. Ranks leave a file for each pass, because they end before the next ones begin."""

    def __init__(self, startup):
        self._folder = tempfile.TemporaryDirectory(prefix="passed-checks-")
        self._patches = pytest.MonkeyPatch()
        self._last_patch = None
        self._choose_kernel, self._verify_step = startup.choose_kernel, startup.verify_step
        self._patches.setattr(startup, "choose_kernel", self.choose_kernel)
        self._patches.setattr(startup, "verify_step", self.verify_step)
        self._watch(mock._patch, "__enter__", lambda patch: patch.getter())
        for name in ("delitem", "setitem", "delattr", "setattr"):
            self._watch(pytest.MonkeyPatch, name, lambda _, target, *__, **___: target)

    def pytest_runtest_logstart(self):
        self._last_patch = None

    def pytest_unconfigure(self):
        self._patches.undo()
        self._folder.cleanup()

    def choose_kernel(self, plan, check, ranks, **options):
        from finetune_trainer.checks.kernel_choice import ADAPTERS, KernelChoice

        def run():
            choice = self._choose_kernel(plan, check, ranks, **options)
            return choice, choice == planned

        planned = KernelChoice(plan.attention, ADAPTERS[plan.attention], [])
        return self._once(run, planned, ranks, check.device, (plan.attention, check))

    def verify_step(self, make_check, settings, **options):
        miniature, objective, packer, *_ = make_check.args

        def run():
            chosen, notes = self._verify_step(make_check, settings, **options)
            return (chosen, notes), chosen == settings and not notes and not miniature.architecture.remote

        config = miniature.architecture.config.to_dict() | {"_name_or_path": None}
        plan = settings.plan.model_copy(update=dict.fromkeys(_UNUSED_PLAN_FIELDS))
        model = settings.model.model_copy(update=dict.fromkeys(_UNUSED_MODEL_FIELDS))
        runtime = settings.runtime.model_copy(update={"sampler": None})
        inputs = (
            replace(miniature.architecture, config=config, outer_config=None),
            replace(settings, model=model, runtime=runtime, plan=plan, mesh=None),
            replace(packer, context_group=packer.context_group is not None),
            (type(objective), objective.temperature, objective.training.model_dump(exclude=_UNUSED_TRAINING_FIELDS)),
            (miniature.images is not None, options),
        )
        return self._once(run, (settings, []), settings.mesh.world, settings.mesh.device, inputs)

    def _once(self, run, clean_result, ranks, device, inputs):
        """`run` returns its result, and whether that is `clean_result`."""
        if device.type != "cpu":
            return run()[0]
        key = repr((inputs, ranks.size, self._last_patch))
        passed = Path(self._folder.name, hashlib.sha256(key.encode()).hexdigest())
        if all(ranks.all_gather(passed.exists())):
            return clean_result
        result, is_clean = run()
        if is_clean:
            passed.touch()
        return result

    def _watch(self, owner, method, target_of):
        original = getattr(owner, method)

        def watched(*arguments, **options):
            target = target_of(*arguments, **options)
            module = target if isinstance(target, str) else getattr(target, "__module__", None)
            module = module or getattr(target, "__name__", "")
            if target is not os.environ and not module.startswith(_OUTSIDE_THE_CHECKS):
                self._last_patch = uuid.uuid4()
            return original(*arguments, **options)

        self._patches.setattr(owner, method, watched)
