"""Refuses a teacher whose logits could not be compared with the student's. It reads no weights."""

import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.facts import DataFacts
from finetune_api.named_models import TEACHER_FIELD, errors_about
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.dataset import has_chats
from finetune_trainer.data.examples import Example
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import has_tokenizer
from finetune_trainer.data.sources.model_folder import listed_files
from finetune_trainer.data.sources.model_support import check_trainable
from finetune_trainer.data.tokenizer import Tokenizer

_OTHER_HEAD = re.compile(r"For(MaskedLM|\w+Classification|QuestionAnswering|MultipleChoice)$")
_TUNE_ON_ANSWERS = (
    "name a teacher with the student's tokenizer, or have this one write the answers and train on them with causal-lm"
)
_SHOWN_TOKENS = 8

_Tokens = dict[int, str]


def check_teacher_kind(folder: Path) -> None:
    """Refuses a model that does not predict the next token. `folder` holds its config."""
    config = ModelConfig(UPath(folder))
    if other := next(filter(_OTHER_HEAD.search, map(str, config.outer.get("architectures") or ())), None):
        raise _unsupported(f"it is a {other:.80}, which does not predict the next token; name a causal language model")
    if ClassifierConfig.read(UPath(folder)):
        raise _unsupported("it is the adapter of a classifier or a reward model; name a causal language model")
    try:
        check_trainable(config, "causal-lm", trust_code=False)
    except JobError as error:
        if error.field != "spec.training.objective":
            raise
        kind = config.outer.get("model_type")
        raise _unsupported(f"a model of type {kind} does not predict the next token; name a causal one") from error


def check_teacher_fits(
    spec: FineTuneJobSpec,
    student_dir: Path,
    teacher_dir: Path,
    data: DataFacts,
    examples: Iterable[Example],
    *,
    may_gain_tokens: bool = False,
) -> list[str]:
    """Refuses a teacher that cannot read the examples as the student does, and returns warnings about one that can.

    The two folders hold each model's config and tokenizer. `may_gain_tokens` means that one of them only stands in for
    the result of an unfinished job, which may add tokens, so only the ids that both have by now are compared.
    """
    if data.images:
        message = "the rows have images, and a teacher reads only text; remove them, or train with causal-lm"
        raise JobError(Reason.DATASET_INVALID, message, TEACHER_FIELD)
    student_config, teacher_config = ModelConfig(UPath(student_dir)), ModelConfig(UPath(teacher_dir))
    _check_context(spec, data, student_config.context_length, teacher_config.context_length)
    student_rows, teacher_rows = student_config.vocabulary_size, teacher_config.vocabulary_size
    if not (student_rows and teacher_rows):
        raise _unsupported("both models must state vocab_size in config.json, so that their logits can be compared")
    if teacher_rows < student_rows and "pre-tokenized" in data.format:
        _check_given_ids(examples, teacher_rows)
    student = _tokenizer_in(student_dir, spec.model)
    if student is None:
        if teacher_rows != student_rows:
            sizes = f"the teacher's embedding has {teacher_rows:,} rows and the student's {student_rows:,}"
            raise _unsupported(f"{sizes}, and no tokenizer shows that they agree; save one into the student's folder")
        return ["the student has no tokenizer, so it is not checked that its token ids mean the same to the teacher"]
    with errors_about(TEACHER_FIELD):
        teacher = _tokenizer_in(teacher_dir, ModelSpec(uri=str(teacher_dir)))
    if teacher is None:
        raise _unsupported("it has no tokenizer to compare with the student's; save its own into its folder")
    student_rows = max(student_rows, max(student.requested_ids, default=0) + 1)
    known, theirs = _tokens_by_id(student), _within(_tokens_by_id(teacher), teacher_rows)
    if may_gain_tokens:
        student_rows = min(student_rows, len(known), len(theirs))
        theirs = _within(theirs, student_rows)
    _require_same_tokens(_within(known, student_rows), theirs, student.requested_ids)
    _refuse_unknown_tokens(known, theirs)
    warnings = []
    if beyond := [token for index, token in theirs.items() if index >= student_rows]:
        problem = f"the student's embedding lacks {len(beyond):,} of the teacher's tokens, such as {beyond[0]!r:.30}"
        warnings.append(f"{problem}, so the loss leaves those out")
    return warnings + (_template_warnings(student, teacher) if has_chats(data.format.split("+")) else [])


def _tokenizer_in(folder: Path, spec: ModelSpec) -> Tokenizer | None:
    return Tokenizer(folder, spec) if has_tokenizer(listed_files(UPath(folder))) else None


def _check_context(spec: FineTuneJobSpec, data: DataFacts, student: int | None, teacher: int | None) -> None:
    if teacher is None:
        return
    longest, subject, fix = data.longest, "the longest example has", "remove the longest rows"
    if spec.training.answers_per_prompt and (generation := spec.resolved().generation):
        longest += generation.max_new_tokens
        longest = min(longest, spec.training.max_length or student or longest)
        subject, fix = "the longest prompt and its answer may have", f"lower generation.maxNewTokens, {fix}"
    if longest > teacher:
        problem = f"{subject} {longest:,} tokens, and the teacher's context is {teacher:,}"
        message = f"{problem}; {fix}, or set training.maxLength to {teacher} to truncate them"
        raise JobError(Reason.DATASET_INVALID, message, TEACHER_FIELD)


def _check_given_ids(examples: Iterable[Example], teacher_rows: int) -> None:
    """Rows of token ids can use the padding of the student's embedding, which no tokenizer would produce."""
    largest = max((int(sequence.input_ids.max()) for example in examples for sequence in example), default=0)
    if largest >= teacher_rows:
        problem = f"a row has the token id {largest}, and the teacher's embedding has only {teacher_rows:,} rows"
        raise JobError(Reason.DATASET_INVALID, f"{problem}; correct the rows, or name another teacher", TEACHER_FIELD)


def _require_same_tokens(own: _Tokens, theirs: _Tokens, requested_ids: list[int]) -> None:
    """Requires each of the student's ids to mean the same token to the teacher."""
    if different := [index for index, token in own.items() if theirs.get(index) != token]:
        first = different[0]
        meaning = f"{theirs[first]!r:.60}" if first in theirs else "no token"
        problem = f"id {first} is {own[first]!r:.60} to the student and {meaning} to the teacher"
        if set(different) <= set(requested_ids):
            fix = "remove it from model.specialTokens, or first tune the teacher with the same list"
            raise _unsupported(f"{problem}; {fix}, or have it write the answers and train on them with causal-lm")
        counted = f"the tokenizers differ in {len(different):,} of the student's {len(own):,} tokens"
        raise _unsupported(f"{counted}: {problem}; {_TUNE_ON_ANSWERS}")


def _refuse_unknown_tokens(known: _Tokens, theirs: _Tokens) -> None:
    """Refuses tokens that the student's tokenizer lacks.

    Where the student's embedding is padded, it would learn to write their ids, which decode to nothing. Elsewhere it
    would learn noise at each position at which the teacher wants one.
    """
    extra = {index: token for index, token in theirs.items() if known.get(index) != token}
    if not extra:
        return
    shown = ", ".join(f"{token!r:.30}" for token in islice(extra.values(), _SHOWN_TOKENS))
    shown += ", ..." if len(extra) > _SHOWN_TOKENS else ""
    problem = f"the student's tokenizer lacks {len(extra):,} of the teacher's tokens: {shown}"
    if list(extra) == list(range(len(known), len(known) + len(extra))):  # Added tokens would get these very ids.
        raise _unsupported(f"{problem}; add them to model.specialTokens in this order, or {_TUNE_ON_ANSWERS}")
    raise _unsupported(f"{problem}; {_TUNE_ON_ANSWERS}")


def _tokens_by_id(tokenizer: Tokenizer) -> _Tokens:
    return dict(sorted((index, token) for token, index in tokenizer.stock.get_vocab().items()))


def _within(tokens: _Tokens, rows: int) -> _Tokens:
    """A token beyond a model's embedding, such as the image token of a text-only Gemma 3, is not one that it has."""
    return {index: token for index, token in tokens.items() if index < rows}


def _template_warnings(student: Tokenizer, teacher: Tokenizer) -> list[str]:
    if not teacher.stock.chat_template:
        return ["the teacher has no chat template, and it reads the chats in the student's, which it may not know"]
    if teacher.stock.chat_template == student.stock.chat_template:
        return []
    problem = "the teacher's chat template differs from the student's, in which it reads the chats"
    return [f"{problem}; to train in the teacher's, set model.chatTemplate to the teacher's address"]


def _unsupported(message: str) -> JobError:
    return JobError(Reason.MODEL_UNSUPPORTED, message, TEACHER_FIELD)
