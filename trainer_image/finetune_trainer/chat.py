"""Chats with a trained model as its users would load it, with stock transformers and PEFT. It decodes greedily."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import DatasetSpec, ModelSpec
from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.data.chat.template import with_image_parts
from finetune_trainer.data.images.appearance import appearance_of
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.images.families import FAMILIES, IMAGE_REFUSAL, ImageFamily
from finetune_trainer.data.images.processor import ImageTokens
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.sources.config_overrides import stored_patch
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import has_tokenizer, unsupported
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_support import check_trainable
from finetune_trainer.data.tokenizer import Tokenizer, declared_stop_ids
from finetune_trainer.generation.decoding import DecodingMode
from finetune_trainer.generation.mode_check import find_decoding_mode
from finetune_trainer.generation.requests import Request, prompt_document
from finetune_trainer.generation.sampler import GREEDY, Sampler
from finetune_trainer.model.architecture import Architecture, find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM, SEQUENCE_SCORES, Head
from finetune_trainer.model.images import ImageInputs, image_features
from finetune_trainer.model.stock import load_stock
from finetune_trainer.output.export.system_prompt import (
    requires_content_parts,
    with_system_prompt,
    without_system_prompt,
)
from finetune_trainer.output.origins import write_files
from finetune_trainer.output.record import RunRecord, read_record
from finetune_trainer.packing.documents import Document, place_images
from finetune_trainer.preparation.fetching import fetch_start
from finetune_trainer.preparation.start import Start, scratch_assignment
from finetune_trainer.scoring_chat import ScoringChat

logger = logging.getLogger(__name__)


def open_chat(
    uri: str,
    claims: dict[str, str],
    scratch: Path,
    system: str | None,
    prompt: str | None,
    images: Sequence[Path],
    *,
    trust_code: bool,
) -> "Chat | ScoringChat":
    """Loads the model. Downloads and conversions go into `scratch`, and `images` open each chat's first message."""
    spec = ModelSpec(uri=uri, trust_remote_code=trust_code)
    start = fetch_start(scratch_assignment(spec, scratch, claims))
    run = _record_of_run(start, claims)
    if run and run.spec["training"]["objective"] == "masked-lm":
        raise unsupported("it was trained as a masked language model, which cannot generate text")
    tuned, scoring = (
        start.model.local(weights=False),
        ClassifierConfig.read(start.model.adapter_path or start.model.path),
    )
    config = ModelConfig(UPath(tuned))
    check_trainable(config, (SEQUENCE_SCORES if scoring else CAUSAL_LM).task, trust_code=trust_code)
    if not has_tokenizer(start.model.tokenizing_files[1]):
        raise unsupported("it has no tokenizer, so it cannot read text")
    tokenizer = Tokenizer(tuned, spec).stock
    template = _template_of(tokenizer, _system_of(run) if system is None else system)
    if scoring is None:
        if prompt is not None:
            raise JobError(
                Reason.INVALID_SPEC, "this model writes its own answers, so leave the option out", "--prompt"
            )
        return Chat(start, tokenizer, template, scratch, images)
    if images:
        raise JobError(Reason.MODEL_UNSUPPORTED, "a classifier or a reward model reads only text", "--image")
    # Unless its run says otherwise, a classifier reads plain text, as it does in transformers' pipeline.
    if len(scoring.names) > 1 and (run is None or "text" in run.facts.data.format.split("+")) and prompt is None:
        template = None
    if template is None and (system or prompt is not None):
        raise JobError(Reason.INVALID_SPEC, "this model reads plain text, so it takes neither --system nor --prompt")
    _, model = _load(start, SEQUENCE_SCORES)
    return ScoringChat(model, scoring, tokenizer, template, prompt, config.context_length)


def _load(start: Start, head: Head) -> tuple[Architecture, Any]:
    folder, trust_code = start.model, start.model.trust_code
    base, adapter = folder.local(weights=True), folder.local(weights=False) if folder.adapter_path else None
    patch = stored_patch(folder.adapter_path)
    architecture = find_architecture(base, head, trust_remote_code=trust_code, config_patch=patch)
    return architecture, load_stock(
        architecture,
        base,
        adapter=adapter,
        vocabulary_size=ModelConfig(UPath(adapter)).vocabulary_size if adapter else None,
        device=torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        # On a CPU half precision is slow, and changes answers.
        dtype="auto" if torch.cuda.is_available() else torch.float32,
        trust_code=trust_code,
        quantization=start.parent.quantization if adapter and start.parent else None,
    )


class Chat:
    def __init__(
        self, start: Start, tokenizer: Any, template: str | None, scratch: Path, images: Sequence[Path]
    ) -> None:
        tuned = start.model.local(weights=False)
        self._messages: list[dict[str, str]] = []
        self._config = ModelConfig(UPath(tuned))
        self._tokenizer = tokenizer
        self._template = template
        self._takes_parts = bool(self._template and requires_content_parts(self._template, self._tokenizer))
        if not self._template:
            logger.info("The model has no chat template, so it continues each message as plain text")
        self._images = _Images(images, start.model, scratch, self._tokenizer) if images else None
        architecture, model = _load(start, CAUSAL_LM)
        self._stops = {*declared_stop_ids(tuned), self._tokenizer.eos_token_id} - {None}
        mode = _decoding_mode(architecture, self._images.family if self._images else None)
        image_inputs = self._images.inputs_for(model) if self._images else None
        self._sampler = Sampler(model, mode, self._stops, batch_tokens=1, images=image_inputs)

    def answer(self, message: str, max_tokens: int, write: Callable[[str], None]) -> bool:
        """Streams the answer to `write`. Returns whether the model ended it with a stop token."""
        if self._images and not self._messages:
            message = self._images.marks + message
        messages = [*self._messages, {"role": "user", "content": message}]
        prompt = prompt_document(self._prompt(messages))
        tokens_left = (self._config.context_length or len(prompt) + max_tokens) - len(prompt)
        if tokens_left < 1:
            problem = f"the chat has {len(prompt):,} tokens, and the model takes {self._config.context_length:,}"
            raise JobError(Reason.INVALID_SPEC, f"{problem}; shorten it")
        request = Request(self._images.attach(prompt) if self._images else prompt, min(max_tokens, tokens_left))
        streamer = _Streamer(self._tokenizer, self._stops, write)
        ((answer,),) = self._sampler.sample([request], GREEDY, streamer.add)
        streamer.end()
        self._messages = [*messages, {"role": "assistant", "content": streamer.text}]
        return answer.is_complete

    def forget(self) -> None:
        self._messages = []

    def _prompt(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._template:
            return list(self._tokenizer.encode(messages[-1]["content"]))
        chat = [with_image_parts(m) if self._takes_parts or IMAGE_MARK in m["content"] else m for m in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                chat, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise unsupported(f"its chat template refuses the chat ({error}); try --system ''") from error
        text = self._images.expanded(text) if self._images else text
        return list(self._tokenizer.encode(text, add_special_tokens=False))


class _Images:
    def __init__(self, files: Sequence[Path], model: ModelFolder, scratch: Path, tokenizer: Any) -> None:
        if ModelConfig(model.path).outer.get("model_type") not in FAMILIES or not tokenizer.chat_template:
            raise JobError(Reason.MODEL_UNSUPPORTED, f"it cannot take an image as input: {IMAGE_REFUSAL}")
        with TemporaryDirectory(dir=scratch) as folder:
            write_files(model.processor_files(), Path(folder))
            self._tokens = ImageTokens(Path(folder), tokenizer)
        self._images, self._layouts = [], []
        for file in files:
            try:
                self._images.append(appearance_of(file.read_bytes()).image)
                self._layouts.append(self._tokens.layout(self._images[-1].size))
            except BadRow as error:
                raise JobError(Reason.INVALID_SPEC, f"the image {file} {error}") from error
        self.family = self._tokens.family
        self.marks = IMAGE_MARK * len(files)

    def expanded(self, text: str) -> str:
        *pieces, last = text.split(self._tokens.placeholder)
        if len(pieces) != len(self._layouts):
            problem = f"the prompt has {self._tokens.placeholder} {len(pieces)} times, for {len(self._layouts)} images"
            raise JobError(Reason.INVALID_SPEC, f"{problem}; leave it out of the message")
        return "".join(piece + layout.text for piece, layout in zip(pieces, self._layouts, strict=True)) + last

    def attach(self, prompt: Document) -> Document:
        loaders = [
            (1, layout.grid, partial(self._tokens.tower_inputs, image))
            for image, layout in zip(self._images, self._layouts, strict=True)
        ]
        return replace(prompt, images=place_images(prompt.tokens, self._tokens.feature_id, loaders))

    def inputs_for(self, model: Any) -> ImageInputs:
        return ImageInputs(self.family, partial(image_features, model.base_model), model.config)


class _Streamer(TextStreamer):  # type: ignore[misc]
    """A streamer that hides only the stop tokens, since the model may be trained to emit other special tokens."""

    def __init__(self, tokenizer: Any, stops: Collection[int], write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, clean_up_tokenization_spaces=False)
        self._stops = stops
        self._write = write
        self.text = ""

    def add(self, tokens: list[int]) -> None:
        if tokens[0] not in self._stops:
            self.put(torch.tensor(tokens))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._write(text)


def _decoding_mode(architecture: Architecture, family: ImageFamily | None) -> DecodingMode:
    try:
        miniature = MiniatureCheck(architecture, (), family)
    except CheckFailed:
        miniature = None
    mode, notes = find_decoding_mode(miniature, "eager", Axis())
    if not mode.caches:  # A chat has one prompt at a time, so a note on batches would not concern it.
        logger.warning("%s", *notes)
    return mode


def _template_of(tokenizer: Any, system: str | None) -> str | None:
    """Returns the chat template with `system` as its system prompt, or None if there is no template.

    If `system` is None, a prompt that the export has built in stays. An empty string removes it.
    """
    if not tokenizer.chat_template:
        return None
    template: str = tokenizer.get_chat_template()
    if system is None:
        return template
    return with_system_prompt(template, system, tokenizer) if system else without_system_prompt(template)


def _system_of(run: RunRecord | None) -> str | None:
    """Returns the system prompt that the run trained with, or None if its dataset's sources disagree.

    The spec is read because not every export has the prompt in its chat template.
    """
    sources = DatasetSpec.model_validate(run.spec["dataset"]).training_sources().values() if run else ()
    systems = {source.system for source in sources}
    return systems.pop() if len(systems) == 1 else None


def _record_of_run(start: Start, claims: dict[str, str]) -> RunRecord | None:
    """Returns the record of the run that made the model, or None if the model is not in that run's output."""
    if start.parent is None or start.parent.name is None:
        return None
    records = map(read_record, resolve_mounted(start.parent.uri, claims, {}).parents[:2])
    return next(filter(None, records), None)
