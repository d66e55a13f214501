"""The files that an export would have beside its weights, made with no training."""

from transformers import AutoTokenizer
from upath import UPath

from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.output.export.companions import Companions
from finetune_trainer.output.export.serving import serving_note
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.records import open_prepared
from support.data import pairs
from support.models import tiny_model


def companions_of(job, rows=None, **sections):
    """Also the tokenizer that stock transformers loads from them, and the note on serving an adapter."""
    assignment = job.assignment(rows or pairs(2), **sections)
    prepare(assignment)
    prepared = open_prepared(assignment)
    base = ModelFolder(UPath(prepared.model_dir), trust_code=False)
    companions = Companions.read(base, tiny_model(), assignment.spec.model, prepared, in_fp32=False)
    for name, content in companions.tuned.items():
        (job.folder / "export" / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / "export" / name).write_bytes(content)
    tokenizer = AutoTokenizer.from_pretrained(job.folder / "export")
    return companions, tokenizer, serving_note(assignment.spec, prepared, companions)
