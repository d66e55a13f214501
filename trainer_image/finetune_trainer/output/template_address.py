"""Reads the chat template at the address in model.chatTemplate."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.chat_templates import MAX_TEMPLATE_LENGTH, TEMPLATE_FIELD, is_jinja, is_template_file
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.readers import decoding
from finetune_trainer.data.readers.rows import BadFile
from finetune_trainer.data.sources.hub import Repository
from finetune_trainer.data.sources.model import hub_repository, peek_model
from finetune_trainer.data.sources.model_files import CONFIG, MODEL_FIELD, has_tokenizer, settings_files
from finetune_trainer.data.sources.model_folder import ModelFolder, stored_model
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.output.origins import open_base, write_files

_HUB_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?/?(.*)")
_WHAT_TO_NAME = "name a .jinja file, a model's folder, or hf://owner/name[@revision][/file.jinja]"


@dataclass(frozen=True)
class FetchedTemplate:
    text: str
    tokens: tuple[str, ...] = ()
    """The template's turn marks, such as <|im_end|>, that are special tokens in the model from which it was taken."""

    def require_tokens_in(self, model: ModelFolder, spec: ModelSpec) -> None:
        """Refuses a model that would spell the turn marks out as text, since no server could stop at such a mark."""
        if not (self.tokens and has_tokenizer(model.tokenizing_files[1])):
            return
        with named_storage_errors(MODEL_FIELD):
            known = Tokenizer(model.local(weights=False), spec.with_template(self.text)).added
        if missing := [token for token in self.tokens if token not in known]:
            line = json.dumps([*(spec.special_tokens or ()), *missing], ensure_ascii=False)
            problem = f"the template of {spec.chat_template} writes tokens that this model's tokenizer lacks"
            message = f"{problem}; to add and train them, set in spec.model: specialTokens: {line}"
            raise JobError(Reason.MODEL_UNSUPPORTED, message, TEMPLATE_FIELD)


def fetch_template(assignment: Assignment) -> FetchedTemplate | None:
    """Returns None if the spec gives no address."""
    address = assignment.spec.model.template_address
    if address is None:
        return None
    try:
        with named_storage_errors(TEMPLATE_FIELD):
            template = _from_hub(address) if parse_uri(address).scheme == "hf" else _from_storage(address, assignment)
    except JobError as error:
        error.field = TEMPLATE_FIELD  # The shared code that reads a model would blame spec.model.uri.
        raise
    if len(template.text) > MAX_TEMPLATE_LENGTH:
        raise _unusable(f"the template of {address} has more than {MAX_TEMPLATE_LENGTH:,} characters; shorten it")
    if not is_jinja(template.text):
        raise _unusable(f"{address} holds no Jinja template; {_WHAT_TO_NAME}")
    return template


def _from_hub(address: str) -> FetchedTemplate:
    parts = _HUB_ADDRESS.fullmatch(address)
    if parts is None or (parts[3] and not is_template_file(parts[3])):
        raise JobError(Reason.INVALID_SPEC, f"{address} is neither a model nor a .jinja file; {_WHAT_TO_NAME}")
    name, revision, file = parts[1], unquote(parts[2] or "main"), parts[3]
    if not file:
        return _from_model(ModelSpec(uri=f"hf://{name}", revision=revision), address, claims={})
    snapshot = Repository(name, "model", TEMPLATE_FIELD).snapshot(revision)
    if file not in snapshot.files:
        raise JobError(Reason.MODEL_NOT_FOUND, f"{name} has no file {file}; {_WHAT_TO_NAME}")
    return _from_file(UPath(*snapshot.download([file])), address)


def _from_storage(address: str, assignment: Assignment) -> FetchedTemplate:
    path = resolve(address, assignment)
    if path.is_file():
        if not is_template_file(address):
            raise _unusable(f"{address} is a file, but not a .jinja file; {_WHAT_TO_NAME}")
        return _from_file(path, address)
    if parse_uri(address).scheme == "configmap" or not path.is_dir():
        raise JobError(Reason.MODEL_NOT_FOUND, f"found no template at {address}; {_WHAT_TO_NAME}")
    return _from_model(ModelSpec(uri=address), address, assignment.claims)


def _from_file(path: UPath, address: str) -> FetchedTemplate:
    try:
        with decoding.open_text(path, decoding.text_encoding(path)) as file:
            text = file.read(MAX_TEMPLATE_LENGTH + 1)
    except (BadFile, UnicodeError) as error:
        raise _unusable(f"{address}: {error}") from error
    if problem := decoding.undecodable(text):
        raise _unusable(f"{address}: {problem}")
    if _is_json(text):  # Jinja would accept it, and its quotes and escapes would be trained.
        raise _unusable(f"{address} holds JSON; save only the template's text, as `jq -r .chat_template` prints it")
    return FetchedTemplate(text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _from_model(spec: ModelSpec, address: str, claims: Mapping[str, str]) -> FetchedTemplate:
    """Returns the default template of a model, an adapter, an output or a checkpoint. It runs none of their code."""
    try:
        base = open_base(spec, claims, lambda whole: peek_model(whole, claims), max_hashed_bytes=0)
        files = base.tuned_files(base.model)
    except JobError as error:
        if error.reason != Reason.MODEL_NOT_FOUND or not has_tokenizer(files := _tokenizer_alone(spec, claims)):
            raise
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        write_files({CONFIG: b"{}", **files}, Path(scratch))
        try:
            tokenizer = Tokenizer(Path(scratch), spec) if has_tokenizer(files) else None
        except JobError as error:
            raise _unusable(f"the tokenizer of {address} cannot be loaded; name a .jinja file instead") from error
    own = tokenizer.stock.chat_template if tokenizer else None
    text = own.get("default") if isinstance(own, dict) else own
    if not (tokenizer and text):
        raise _unusable(f"{address} has no chat template; name a model that was tuned for chats")
    template = ChatTemplate(tokenizer)
    marks = (token for token in template.written_tokens if token in text and template.control_tokens.fullmatch(token))
    return FetchedTemplate(text, tuple(dict.fromkeys(marks)))


def _tokenizer_alone(spec: ModelSpec, claims: Mapping[str, str]) -> dict[str, bytes]:
    """Reads a tokenizer that was saved without a model, or with an adapter whose base is out of reach."""
    if repository := hub_repository(spec):
        snapshot = repository.snapshot(spec.revision)
        names = settings_files(snapshot.files, code=False)
        return {name: file.read_bytes() for name, file in zip(names, snapshot.download(names), strict=True)}
    folder = stored_model(spec, claims)
    return {name: (folder.path / name).read_bytes() for name in settings_files(folder.files, code=False)}


def _unusable(message: str) -> JobError:
    return JobError(Reason.MODEL_UNSUPPORTED, message, TEMPLATE_FIELD)
