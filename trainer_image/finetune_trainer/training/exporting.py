"""The export: rehearsed before step 1, and at the end of a run written, checked and only then published."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor, nn
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.checks.export import ExportCheck
from finetune_trainer.checks.export_form import FormCheck
from finetune_trainer.checks.export_scores import ScoresCheck, documents_to_score
from finetune_trainer.checks.exported_weights import (
    Checksums,
    checksum,
    trained_adapter_checksums,
    trained_weight_checksums,
)
from finetune_trainer.data.examples import TokenSequence
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.roles import Trained
from finetune_trainer.model.ties import has_own_head, was_untied
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.export.card import Usage
from finetune_trainer.output.export.companions import Companions
from finetune_trainer.output.export.completeness import export_folders
from finetune_trainer.output.export.description import recipe_of, usage_of
from finetune_trainer.output.export.exporter import BaseSnapshot, Exporter, TrainedModel
from finetune_trainer.output.export.folder import CARD, ExportFiles, ExportFolder
from finetune_trainer.output.export.layout import Layout
from finetune_trainer.output.export.towers import MergedTensor
from finetune_trainer.output.export.weights import copy_base_tensors
from finetune_trainer.output.files import Digest, make_folder
from finetune_trainer.output.record import ExportCheckResult
from finetune_trainer.packing.documents import Document
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_UNVERIFIED_FOLDER = "unverified"
_CHECKED_TOKENS, _CHECKED_WITH_IMAGES = 256, 768


@dataclass(frozen=True)
class Published:
    files: dict[str, Digest]
    checks: dict[str, ExportCheckResult]
    """The result of the export check, by the folder's name."""


class Export:
    """The export of one run. Every rank builds one and makes the same calls."""

    def __init__(self, trainer: Trainer, attempt: OutputAttempt, peers: Axis) -> None:
        engine, spec, prepared = trainer.engine, trainer.spec_as_trained, trainer.prepared
        self._trainer = trainer
        self._engine = engine
        self._spec = spec
        self._prepared = prepared
        self._peers = peers
        self._attempt = attempt
        self._trained = TrainedModel(engine.model, engine.architecture, trainer.earlier_adapter)
        self._snapshot: BaseSnapshot | None = None
        """The parts of the base's files that the export needs. Only rank 0 has them."""
        layout = peers.compute_on_rank_zero(self._take_snapshot)
        snapshot = self._snapshot
        self._exporter = Exporter(self._trained, snapshot, layout)
        self._tower_checksums: Checksums = _checksums_of_towers(snapshot) if snapshot else {}
        self.recipe = None
        """The recipe that each checkpoint stores, so that it can be exported later. Only rank 0 has it."""
        if snapshot:
            self.recipe = recipe_of(
                spec, prepared, snapshot.companions, engine.precision, changes_towers=bool(self._tower_checksums)
            )
            role = engine.build.settings.role
            frozen = list(role.frozen) if isinstance(role, Trained) else []
            if frozen or (spec.lora and spec.lora.train_modules):
                own_head = has_own_head(self._trained.stock_model)
                self.recipe = self.recipe.model_copy(update={"frozen": frozen, "has_own_head": own_head})
        self.serving_note = self.recipe.serving_note if self.recipe else None

    def _take_snapshot(self) -> Layout:
        """Reads what the export needs from the base's files, which may be changed or deleted during training."""
        spec, prepared, trained = self._spec, self._prepared, self._trained
        in_fp32 = self._engine.precision == "fp32"
        base = ModelFolder(UPath(prepared.model_dir), spec.model.trust_remote_code)
        companions = Companions.read(base, trained.stock_model, spec.model, prepared, in_fp32=in_fp32)
        if was_untied(trained.stock_model, trained.architecture.config):
            companions = companions.with_untied_head()
        if trained.architecture.classifier:
            companions = companions.for_classifier(trained.architecture, spec, prepared)
        expected = ExpectedBase(prepared.model_commit, prepared.base_files)
        snapshot = BaseSnapshot.take(base, prepared.base_uri, expected, companions, trained, in_fp32=in_fp32)
        layout = snapshot.layout_of(trained, in_fp32=in_fp32) if spec.lora is None or spec.output.merged else {}
        copies = copy_base_tensors(layout, snapshot.tensors, self._attempt.staging / "untrained-tensors")
        self._snapshot = replace(snapshot, copies=copies)
        return layout

    def _is_adapter(self, name: str) -> bool:
        return self._spec.lora is not None and name == "model"

    def rehearse(self) -> None:
        """Dry-runs the export, omitting a whole model's weight values, and checks all that training cannot change.

        A wrong name, shape, tie or file then fails the job before it has taken any step.
        """
        for name in export_folders(self._spec):
            if problem := self._rehearse(name):
                message = f"{name}/ would fail its check after training: {problem}. No step was taken"
                raise JobError(Reason.EXPORT_CHECK_FAILED, f"{message}; please report this with the model's name.")

    def _rehearse(self, name: str) -> str | None:
        engine, exporter, snapshot = self._engine, self._exporter, self._snapshot
        # An adapter can be larger than the pod's own disk, so it goes to the output's volume if there is one.
        parent = self._attempt.staging if snapshot and is_local(self._attempt.staging) else None
        if parent:
            make_folder(parent)
        with tempfile.TemporaryDirectory(prefix="finetune-", dir=parent.path if parent else None) as scratch:
            folder, checksums = ExportFiles(UPath(scratch)) if snapshot else None, None
            if self._is_adapter(name):
                exporter.write_adapter(folder)
                checksums = self._trained_checksums(name)
            elif folder:
                exporter.write_whole_model_without_values(folder)

            def find_problem() -> str | None:
                assert snapshot is not None
                check = FormCheck(engine.architecture, self._spec.model.trust_remote_code, self._prepared, snapshot)
                try:
                    if checksums is None:
                        tensors = self._trained.weights({}).tensors
                        parameters = {
                            own: tensor for own, tensor in tensors.items() if isinstance(tensor, nn.Parameter)
                        }
                        check.rehearse_whole_model(Path(scratch), parameters)
                    else:
                        check.rehearse_adapter(Path(scratch), checksums)
                except CheckFailed as failure:
                    return str(failure)
                return None

            return self._peers.compute_on_rank_zero(find_problem)

    def run(
        self,
        names: list[str],
        step: int,
        card: Callable[[Usage], bytes],
        earlier_export: Mapping[str, Digest],
        on_progress: Callable[[], None],
    ) -> Published:
        """Writes, checks and publishes the folders `names` with the weights of `step`.

        Only rank 0 calls `card` and gets a full result.
        """
        folders = [folder for name in names if (folder := self._write(name, step, on_progress))]
        for folder in folders:
            folder.write(CARD, card(self._usage(folder)))
        check = self._export_check(on_progress)
        trained = {name: self._trained_checksums(name) for name in names}
        published = Published({}, {})

        def check_and_publish() -> str | None:
            assert check is not None
            for folder in folders:
                on_progress()
                try:
                    result = check.run(folder, trained[folder.name], is_adapter=self._is_adapter(folder.name))
                except CheckFailed as failure:
                    for unverified in folders:
                        unverified.publish(f"{_UNVERIFIED_FOLDER}/{unverified.name}", earlier_export={})
                    return f"{folder.name}/ failed its check: {failure}"
                _log_result(folder.name, result)
                published.checks[folder.name] = result
            for folder in folders:
                published.files.update(folder.publish(folder.name, earlier_export))
            return None

        if problem := self._peers.compute_on_rank_zero(check_and_publish):
            kept = f"It is kept in {_UNVERIFIED_FOLDER}/, and the last checkpoint stays"
            raise JobError(Reason.EXPORT_CHECK_FAILED, f"{problem}. {kept}; please report this with the model's name.")
        return published

    def _write(self, name: str, step: int, on_progress: Callable[[], None]) -> ExportFolder | None:
        """Collective. Writes one folder in the attempt's staging folder, and returns it on rank 0."""
        folder = ExportFolder(self._attempt, name, step) if self._snapshot else None
        if self._is_adapter(name):
            self._exporter.write_adapter(folder)
        else:
            self._exporter.write_whole_model(folder, on_progress)
        return folder

    def _trained_checksums(self, name: str) -> Checksums:
        """Collective. Returns the checksums of the trained weights, which it gathers from their shards."""
        if self._is_adapter(name):
            return trained_adapter_checksums(
                self._engine.model, self._engine.architecture, self._trainer.earlier_adapter
            )
        return trained_weight_checksums(self._engine.model, self._exporter.dtypes) | self._tower_checksums

    def _trained_outputs(self) -> tuple[Sequence[Document], Tensor]:
        """Collective. Runs the model on the start of one example, and returns those documents and their outputs.

        All of the example's tokens count, whether or not they are trained.
        """
        engine = self._engine
        examples = self._prepared.train
        if classifier := engine.architecture.classifier:
            pieces = documents_to_score(examples[0][0].input_ids, classifier.pad_token_id)
            micro_batch = engine.collator.packer.micro_batch([pieces], len(pieces))
            return pieces, engine.infer(lambda forward: forward.sequence_scores()[0], [micro_batch])[0]
        images = examples.images_of(0)
        starts = (ids if images else ids[:_CHECKED_TOKENS] for ids, _ in examples[0])
        # A prompt may be a single token, which leaves nothing to predict.
        starts = (ids if len(ids) > 1 else ids.repeat(2) for ids in starts)
        documents = engine.objective.documents(tuple(TokenSequence(ids, ids) for ids in starts), 0, 0)
        if self._trainer.image_feed and images:
            documents = [
                self._trainer.image_feed.attach(own, images).truncated(_CHECKED_WITH_IMAGES) for own in documents
            ]
        return documents, engine.token_logprobs(documents)

    def _export_check(self, on_progress: Callable[[], None]) -> ExportCheck | None:
        """Collective. Returns the export check on rank 0."""
        engine = self._engine
        documents, outputs = self._trained_outputs()
        engine.optimizer.state.clear()  # The last checkpoint holds this state, and the check needs the memory.
        snapshot = self._snapshot
        if snapshot is None:
            return None
        return (ScoresCheck if engine.architecture.classifier else ExportCheck)(
            architecture=engine.architecture,
            trusts_code=self._spec.model.trust_remote_code,
            quantization=self._spec.model.quantization,
            prepared=self._prepared,
            base=snapshot,
            dtype=DTYPES[engine.precision],
            device=engine.device,
            documents=documents,
            image_family=self._trainer.image_family,
            trained_outputs=outputs,
            on_progress=on_progress,
        )

    def _usage(self, folder: ExportFolder) -> Usage:
        assert self.recipe is not None
        is_adapter = self._is_adapter(folder.name)
        return usage_of(self._engine.architecture, self.recipe, self._spec.model.quantization, is_adapter=is_adapter)


def _checksums_of_towers(snapshot: BaseSnapshot) -> Checksums:
    """Returns the checksums of the tower weights into which an earlier adapter is merged."""
    merged = (tensor for tensor in snapshot.tensors.values() if isinstance(tensor, MergedTensor))
    return {tensor.parameter: checksum(tensor.whole()) for tensor in merged}


def _log_result(name: str, result: ExportCheckResult) -> None:
    if result.loaded_score is not None:
        scores = f"{result.loaded_score:.4f} against the trainer's {result.trained_score:.4f}"
        log.info("%s/ loads with stock transformers, and its mean absolute score of one example is %s", name, scores)
    elif result.loaded_loss is None:
        shown = "the trained weights" if result.weights_compared else "the base's files and tensors"
        log.warning("%s/ has %s, but was not run: %s", name, shown, result.not_loaded)
    else:
        losses = f"{result.loaded_loss:.4f} against the trainer's {result.trained_loss:.4f}"
        log.info("%s/ loads with stock transformers, and its loss on one example is %s", name, losses)
