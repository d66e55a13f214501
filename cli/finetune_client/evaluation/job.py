"""Writes the job of no steps that evaluates a model as it was trained.

A run.json may come from anyone, so only the settings that are named here are taken from it.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from finetune_api import API_VERSION, KIND
from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.manifest import Manifest, to_manifest
from finetune_api.manifest_errors import invalid
from finetune_api.overrides import Override, overridden
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import SCORING_OBJECTIVES, objective_family
from finetune_client.evaluation.readings import Reading, system_prompts
from finetune_client.evaluation.subject import Subject
from finetune_client.own_graders import remembered_graders

Section = dict[str, Any]
_DEFAULT_GRADER = {"builtin": "exact-match"}


@dataclass(frozen=True)
class Evaluation:
    subject: Subject
    data: str
    output: str
    overrides: Sequence[Override]
    trusts_code: bool
    in_cluster: bool
    split: str | None = None

    def manifest(self, reading: Reading) -> Manifest:
        """Returns the job, with the user's --set applied last."""
        metadata = {"name": self._name(), "labels": self.subject.queue_labels}
        header = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
        document = overridden({**header, "spec": self._spec(reading)}, self.overrides)
        self._drop_unused(document["spec"])
        return to_manifest(document)

    def sets(self, *path: str) -> bool:
        """Returns whether --set gives the whole of a field, alone or with its section."""
        return any(path[: len(change.path)] == change.path for change in self.overrides)

    @property
    def removes_graders(self) -> bool:
        return any(change.path == ("graders",) and change.value is None for change in self.overrides)

    def require_consent(self, spec: FineTuneJobSpec) -> None:
        """Refuses to run any code that comes with the result, unless the command line allows it."""
        run, facts = self.subject.run, self.subject.facts
        if self.trusts_code or run is None:
            return
        used_model_code = facts.model.remote_code if facts else run.model.trust_remote_code
        if used_model_code and not self.sets("model", "trustRemoteCode"):
            raise JobError(Reason.FORBIDDEN, "the run used the model's own code; pass --trust-remote-code to run it")
        functions = [grader.function for grader in spec.graders or () if grader.function]
        are_users_own = self.sets("graders") and (spec.code is None or self.sets("code", "uri"))
        # In the cluster, the functions run again where the job ran them, with the same policy and rights.
        have_run_here = self.subject.is_job if self.in_cluster else self._own_copy_of_code() is not None
        if functions and not (are_users_own or (have_run_here and not self.sets("graders"))):
            source = f" from {spec.code.uri}" if spec.code else ""
            message = (
                f"the graders {', '.join(functions)} would run the run's own code{source}; pass --trust-remote-code "
                "to allow that, or choose a built-in grader with --set 'graders=[{builtin: exact-match}]'"
            )
            raise JobError(Reason.FORBIDDEN, message)

    def system_prompt_note(self, reading: Reading) -> str | None:
        """Returns a note if the sources of a mix differ in their system prompts, and refuses if none is the default."""
        run = self.subject.run
        if run is None or self.sets("dataset", "system") or len(prompts := system_prompts(run, reading)) == 1:
            return None
        problem, fix = "the run's sources have different system prompts", "choose with --set dataset.system=TEXT"
        if run.dataset.system not in prompts:
            raise invalid(f"{problem}; {fix}, or null for none")
        return f"{problem}, and these rows get {'its dataset.system' if run.dataset.system else 'none'}; {fix}"

    def _own_copy_of_code(self) -> str | None:
        """Returns this machine's copy of the run's grader code, if the user has run it here."""
        run = self.subject.run
        return remembered_graders(run, self.subject.code_hash) if run and not self.in_cluster else None

    def _name(self) -> str:
        name = f"{re.sub('[^a-z0-9]+', '-', self.subject.name.lower())[:40]}-eval".lstrip("-")
        # Each output gets a job of its own, and the same command finds that job again.
        return f"{name}-{hashlib.sha256(self.output.encode()).hexdigest()[:6]}" if self.in_cluster else name

    def _spec(self, reading: Reading) -> Section:
        columns = reading.columns and reading.columns.to_wire()
        spec: Section = {
            "model": {"uri": self.subject.uri},
            "dataset": _present({"uri": self.data, "columns": columns, "split": self.split}),
            "training": {"objective": reading.objective, "maxSteps": 0},
            "output": {"uri": self.output},
        }
        if self.subject.is_adapter:
            spec["lora"] = {}  # The adapter's own rank and layers apply.
        if reading.has_answers:
            spec["graders"] = [dict(_DEFAULT_GRADER)]
        if self.subject.run:
            for name, taken in self._from_run(self.subject.run, reading).items():
                spec[name] = spec.get(name, {}) | taken if isinstance(taken, dict) else taken
        # A model that was trained with transformers' own class must not switch to the code that ships with it.
        if self.trusts_code and (self.subject.run is None or self.subject.run.model.trust_remote_code):
            spec["model"]["trustRemoteCode"] = True
        return spec

    def _from_run(self, run: FineTuneJobSpec, reading: Reading) -> Section:
        prompts = system_prompts(run, reading)
        system = next(iter(prompts)) if len(prompts) == 1 else run.dataset.system
        spec: Section = {
            "model": _fields(run.model, "chat_template", "max_image_pixels"),
            "dataset": _fields(run.dataset, "ignore") | _present({"system": system}),
            "training": _fields(run.training, "seed"),
            "runtime": _fields(run.runtime, "precision", "packing", "fsdp_wrap", "disabled_patches"),
            # Frozen weights need fewer GPUs than training did, so the planner chooses their number again.
            "resources": {"gpus": 0} if run.resources.gpus == 0 else _fields(run.resources, "vendor", "gpu_models"),
        }
        if run.runtime.precision == "fp8":
            spec["runtime"]["precision"] = "bf16"  # Only training steps use FP8, so the GPU need not have it.
        if run.model.template_address:
            del spec["model"]["chatTemplate"]  # The result holds that template, and the address may be gone.
        if run.dataset.train_on == "all" or (run.dataset.train_on == "last" and reading.has_answers):
            spec["dataset"] |= _fields(run.dataset, "train_on")
        if self.subject.is_adapter:
            spec["model"] |= _fields(run.model, "quantization")
        if reading.objective == run.training.objective:
            spec["training"] |= _fields(run.training, objective_family(reading.objective))
        if reading.has_answers:
            spec |= _fields(run, "graders", "code", "generation")
            if run.code and (own_copy := self._own_copy_of_code()):
                spec["code"] = {"uri": own_copy}  # The file that the run named may have changed since.
        else:
            # A loss or a label depends on where a text is cut. Chats to answer are not cut, so that no prompt is lost.
            spec["training"] |= _fields(run.training, "max_length")
            if not run.training.truncate:
                spec["training"]["truncate"] = False
        if self.in_cluster:
            spec["pod"] = run.pod.model_dump(mode="json", exclude_unset=True, exclude_none=True)
            if self.subject.is_job:
                spec |= _fields(run, "registry_secret")  # An adapter's base may be in a registry.
            if self.subject.uri.startswith("job://"):
                spec["model"] |= _fields(run.model, "cache_uri")
            spec["runtime"] |= _fields(run.runtime, "attention")
        return spec

    def _drop_unused(self, spec: Section) -> None:
        """Removes the inherited settings that --set has left without a use."""
        training = spec.get("training") or {}
        if training.get("maxSteps") != 0:
            raise invalid("an evaluation has no steps; to train, use `run` or `submit`", "spec.training.maxSteps")
        if training.get("objective") in ("masked-lm", *SCORING_OBJECTIVES) and not self.sets("graders"):
            spec.pop("graders", None)
        if training.get("objective") != "causal-lm" and not self.sets("dataset", "trainOn"):
            (spec.get("dataset") or {}).pop("trainOn", None)
        graders = spec.get("graders") if isinstance(spec.get("graders"), list) else []
        if not graders and not any(change.path[0] == "generation" for change in self.overrides):
            spec.pop("generation", None)
        if not any(isinstance(grader, dict) and grader.get("function") for grader in graders or ()):
            spec.pop("code", None)


def _fields(section: ApiModel, *names: str) -> Section:
    return section.model_dump(mode="json", include=set(names), exclude_none=True)


def _present(fields: Section) -> Section:
    return {name: value for name, value in fields.items() if value is not None}
