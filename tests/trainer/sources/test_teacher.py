"""What preparation makes of spec.teacher: where it may come from, and what it must share with the student."""

import json

import pytest

from finetune_api.named_models import TEACHER_FIELD
from finetune_api.reasons import Reason
from finetune_trainer.launch.scratch import with_scratch_bytes
from finetune_trainer.preparation.prepare import prepare, prepare_again_if_needed
from support.data import pairs, save_model_stub, warned
from support.hub import files_of
from support.tokenizers import CHATML, TOKENS, save_tiny_tokenizer

WITH_THINK = {"added_tokens_decoder": {str(TOKENS): {"content": "<think>", "special": False}}}


def save_teacher(job, tokenizer=None, **config):
    return save_tiny_tokenizer(save_model_stub(job.folder / "teacher", **config), **tokenizer or {})


def taught_by(uri, **training):
    return {"teacher": {"uri": str(uri)}, "training": {"objective": "distillation", **training}}


@pytest.mark.parametrize("rows", [320, 640])
def test_a_teacher_may_be_of_another_family_and_padded_to_another_size(job, rows):
    teacher = save_teacher(job, model_type="mistral", vocab_size=rows)
    prepared = job.prepare(pairs(3), **taught_by(teacher))
    facts = prepared.facts
    assert (prepared.teacher.model_dir, facts.teacher.model_type, facts.data.warnings) == (teacher, "mistral", [])


@pytest.mark.parametrize(
    ("tokenizer", "config", "words"),
    [
        ({"extra_tokens": ["<x>"]}, {}, "id 5 is '!' to the student and '<x>' to the teacher; name a teacher with"),
        ({}, {"vocab_size": 261}, "id 261 is 'us' to the student and no token to the teacher"),
        ({}, {"max_position_embeddings": 16}, "the teacher's context is 16"),
        ({}, {"architectures": ["LlamaForSequenceClassification"]}, "does not predict the next token"),
        ({}, {"model_type": "distilbert"}, "does not predict the next token"),
        ({}, {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "only spec.model may run code"),
        ({}, {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_an_unsuitable_teacher_is_refused(job, tokenizer, config, words):
    sections = taught_by(save_teacher(job, tokenizer, **config))
    error = job.refusal(pairs(3), model={"trustRemoteCode": True}, **sections)
    assert (error.field, words in error.message) == (TEACHER_FIELD, True), error


def test_a_teacher_that_is_missing_truncated_or_without_a_tokenizer_is_named(job):
    def refusal():
        error = job.refusal(pairs(3), **taught_by(job.folder / "teacher"))
        assert error.field == TEACHER_FIELD
        return error.message

    assert "is not a folder" in refusal()
    weights = save_model_stub(job.folder / "teacher") / "model.safetensors"
    assert "it has no tokenizer" in refusal()
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "copy the model again" in refusal()


def test_a_special_token_that_the_teacher_lacks_is_refused(job):
    error = job.refusal(pairs(3), model={"specialTokens": ["<tool>"]}, **taught_by(save_teacher(job)))
    assert "'<tool>' to the student and no token to the teacher; remove it from model.specialTokens" in error.message


def test_a_token_that_only_the_teacher_has_is_refused_until_the_student_adds_it(job):
    sections = taught_by(save_teacher(job, WITH_THINK))
    error = job.refusal(pairs(3), **sections)
    assert "lacks 1 of the teacher's tokens: '<think>'; add them to model.specialTokens" in error.message
    assert job.prepare(model={"specialTokens": ["<think>"]}, **sections).facts.data.warnings == []


def test_a_shared_token_beyond_the_students_embedding_draws_a_warning(job):
    student = save_tiny_tokenizer(save_model_stub(job.folder / "student", vocab_size=TOKENS), **WITH_THINK)
    prepared = job.prepare(pairs(3), model={"uri": str(student)}, **taught_by(save_teacher(job, WITH_THINK)))
    assert warned(prepared, "embedding lacks 1 of the teacher's tokens, such as '<think>'")


def test_the_teachers_own_template_draws_a_warning(job):
    template = "{{ bos_token }}" + CHATML
    sections = taught_by(save_teacher(job, {"chat_template": template}))

    assert warned(job.prepare(pairs(3), **sections), "the teacher's chat template differs")
    assert not warned(job.prepare(model={"chatTemplate": template}, **sections), "chat template")
    assert not warned(job.prepare([{"text": "No chat"}], **sections), "chat template")


def test_sampled_answers_must_fit_the_teachers_context_too(job):
    sections = taught_by(save_teacher(job, max_position_embeddings=64), distillation={"onPolicy": True})
    assert "lower generation.maxNewTokens" in job.refusal(pairs(3), **sections).message
    assert job.prepare(generation={"maxNewTokens": 16}, **sections).teacher


def test_rows_of_ids_may_not_use_padding_that_the_teacher_lacks(job):
    error = job.refusal([{"input_ids": [5, 6, 320]}], **taught_by(save_teacher(job, vocab_size=320)))
    assert (error.reason, "the token id 320" in error.message) == (Reason.DATASET_INVALID, True)


def test_a_teacher_from_the_hub_goes_through_the_cache_and_keeps_its_commit(job, hub):
    files = files_of(save_teacher(job))
    commit = hub.push("acme/large", files, branch="v2")
    sections = taught_by("hf://acme/large") | {"model": {"cacheUri": str(job.folder / "cache")}}
    sections["teacher"]["revision"] = "v2"

    first = job.prepare(pairs(3), **sections)
    hub.push("acme/large", files | {"README.md": b"Newer"}, branch="v2")

    assert first.teacher.model_dir == job.folder / "cache/models/acme--large" / commit
    assert job.prepare(**sections).facts.teacher.commit == commit


def test_a_teacher_that_was_replaced_after_preparation_is_checked_again(job):
    teacher = save_teacher(job)
    assignment = job.assignment(pairs(3), **taught_by(teacher))
    prepare(assignment)
    config = json.loads((teacher / "config.json").read_text())
    (teacher / "config.json").write_text(json.dumps(config | {"vocab_size": 640}))
    assert prepare_again_if_needed(assignment, None).facts.teacher.vocabulary_size == 640


@pytest.mark.slow
def test_a_teacher_on_s3_is_copied_to_the_pods_disk_and_hashed_there(job, s3, s3_server):
    files = files_of(save_teacher(job))
    s3_server.files.pipe({f"{s3}/teacher/{name}": content for name, content in files.items()})

    local, remote = (job.prepare(pairs(3), **taught_by(uri)) for uri in (job.folder / "teacher", f"{s3}/teacher"))

    assert files.items() <= files_of(remote.teacher.model_dir).items()
    assert remote.teacher.identity.difference_from(local.teacher.identity) is None
    facts = with_scratch_bytes(remote.facts, job.assignment(**taught_by(f"{s3}/teacher")))
    assert facts.scratch_bytes == sum(map(len, files.values()))
