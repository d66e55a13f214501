"""The model card: README.md beside the weights."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from finetune_api.metrics import ANSWER_PROBLEMS, metric_format, metric_title
from finetune_api.named_models import TEACHER_FIELD
from finetune_api.printable import printable
from finetune_api.progress import StepProgress, for_display
from finetune_api.spec.sources import Quantization
from finetune_api.spec.training import LoraSpec, objective_family
from finetune_api.verdict import ending_summary, verdict
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_files import CLASSIFIER_CONFIG, CONFIG_PATCH
from finetune_trainer.objectives.objective import find_head
from finetune_trainer.output.metrics import StepMetrics
from finetune_trainer.output.own_copies import copy_name
from finetune_trainer.output.record import RunRecord

_SYSTEM_IS_ADDED = "The chat template adds it to every chat that has no system turn of its own."
_SEND_THE_SYSTEM = "The chat template does not add it, so send the appropriate one as the system turn."
_BITSANDBYTES_OPTIONS = {"nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4"', "int8": "load_in_8bit=True"}
_SCORING = (
    "**Scores:** `model(**inputs).logits` has one row for each input. Load the tokenizer from this folder, since it "
    'pads as the model expects. For text, the inputs are `tokenizer(texts, padding=True, return_tensors="pt")`, '
    'and for chats `tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")`, with no generation '
    'prompt. `pipeline("text-classification", model=model, tokenizer=tokenizer)` takes text.'
)


@dataclass(frozen=True)
class Usage:
    """What a reader has to know to load the folder."""

    class_name: str
    lora: LoraSpec | None = None
    """The LoRA settings of the run. A job that continues an adapter has that adapter's settings."""
    is_adapter: bool = False
    resized_vocabulary: int | None = None
    """The size of the vocabulary, if the base's must be resized to take the adapter."""
    adds_system_prompt: bool = False
    """Whether the exported chat template inserts dataset.system."""
    serving_note: str | None = None
    classifier: ClassifierConfig | None = None
    unquantized_layers: tuple[str, ...] = ()
    """The layers that an adapter's quantized base must leave unquantized, if transformers would choose others."""
    patches_config: bool = False
    """Whether an adapter's base must be loaded with other values in its config."""


def model_card(record: RunRecord, history: Sequence[StepMetrics], usage: Usage, progress: StepProgress) -> bytes:
    """Returns the content of README.md. `progress` describes the exported step."""
    spec, data = record.spec, record.facts.data
    training, lora = spec["training"], usage.lora
    base = record.base_address
    history = history[: progress.exported_step]
    head = find_head(training["objective"])
    header: dict[str, object] = {
        "library_name": "peft" if usage.is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if data.images else head.pipeline_tag,
        "tags": ["finetune-operator", *(["lora"] if lora else [])],
    }
    if base.startswith("hf://"):
        header["base_model"] = base.removeprefix("hf://")
    sources = spec["dataset"].get("mix") or [spec["dataset"]]
    addresses = ", ".join(_code(source["uri"]) for source in sources)
    facts = {
        "Base model": _code(base) + (f" at {_code(record.model_commit)}" if record.model_commit else ""),
        "Method": f"LoRA, rank {lora.rank}, alpha {lora.alpha:g}" if lora else "full fine-tuning",
        "Data": f"{addresses}: {data.examples:,} examples, {data.tokens:,} tokens",
        "Data hash": _code(record.data_hash),
        "Training": f"{len(history):,} steps, peak learning rate {training['learningRate']:g}, "
        f"{training['schedule']} schedule, seed {training['seed']}",
        "Training loss": f"{history[0].loss:.4f} at the first step, {history[-1].loss:.4f} at the last",
    }
    if usage.is_adapter and copy_name(base):
        note = "That folder of the run's output was made from a checkpoint and may be the only copy, so keep it"
        facts["Base model"] += f". {note}"
    if lora and lora.experts:
        facts["Method"] += ", on the experts too"
    if record.quantization:
        facts["Method"] += f", with the base in {record.quantization.upper()}"
    if lora and lora.train_modules:
        facts["Trained in full"] = ", ".join(map(_code, spec["lora"].get("trainModules") or lora.train_modules))
    if patterns := training.get("freeze"):
        facts["Method"], facts["Frozen"] = "fine-tuning with frozen weights", ", ".join(map(_code, patterns))
    if settings := training.get(objective_family(training["objective"])):
        facts["Objective"] = f"{training['objective']}: " + ", ".join(
            f"{key} {value}" for key, value in settings.items()
        )
    for name, value in for_display(history[-1].named_in_training).items():
        if value or name not in ANSWER_PROBLEMS:
            facts[metric_title(name)] = f"{value:{metric_format(name)}} at the last step"
    if graders := spec.get("graders"):
        names = (grader.get("builtin") or grader.get("function") or grader["model"] for grader in graders)
        facts["Graders"] = ", ".join(map(_code, names))
    if teacher := record.other_models.get(TEACHER_FIELD):
        commit = teacher.commits.get(teacher.uri)
        facts["Teacher"] = _code(teacher.uri) + (f" at {_code(commit)}" if commit else "")
    before = for_display(record.held_out_before.by_name())
    for name, after in for_display(history[-1].held_out.by_name()).items():
        if name not in ANSWER_PROBLEMS or after or before.get(name):
            style = metric_format(name)
            earlier = f"{before[name]:{style}} before, " if name in before else ""
            facts[metric_title(name)] = f"{earlier}{after:{style}} after"
    if record.parent:
        of_run = f" (step {record.parent.step:,} of {_code(record.parent.name)})" if record.parent.name else ""
        facts["Started from"] = _code(record.parent.uri) + of_run
    if overrides := spec["model"].get("configOverrides"):
        facts["Config overrides"] = _code(json.dumps(overrides))
    if tokens := spec["model"].get("specialTokens"):
        facts["Added tokens"] = ", ".join(map(_code, tokens))
    facts["Software"] = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {_code(record.name)}\n",
        *(f"{sentence}\n" for sentence in (verdict(progress, record.facts), ending_summary(progress)) if sentence),
        *(f"- **{label}:** {value}" for label, value in facts.items()),
        "\nThe licences of the base model and of the data apply.\n",
        f"```python\n{_loading_code(usage, record.quantization, remote_code=record.facts.model.remote_code)}\n```\n",
    ]
    if usage.classifier:
        lines.append(f"{_SCORING}\n")
    if usage.serving_note:
        lines.append(f"**Serving:** {usage.serving_note}\n")
    if systems := dict.fromkeys(
        filter(None, (source.get("system", spec["dataset"].get("system")) for source in sources))
    ):
        advice = _SYSTEM_IS_ADDED if usage.adds_system_prompt else _SEND_THE_SYSTEM
        lines.append(f"**System prompt:** {', '.join(map(_code, systems))}. {advice}\n")
    return "\n".join(lines).encode()


def _loading_code(usage: Usage, quantization: Quantization | None, *, remote_code: bool) -> str:
    name = usage.class_name
    trust = ", trust_remote_code=True" if remote_code else ""
    if not usage.is_adapter:
        return f'from transformers import {name}\n\nmodel = {name}.from_pretrained("path/to/this/folder"{trust})'
    changes = f"base.resize_token_embeddings({usage.resized_vocabulary})\n" if usage.resized_vocabulary else ""
    imports, setup, options = name, "", trust
    if quantization:
        imports = f"{name}, BitsAndBytesConfig"
        skipped = f", llm_int8_skip_modules={list(usage.unquantized_layers)}" if usage.unquantized_layers else ""
        setup = f"{quantization} = BitsAndBytesConfig({_BITSANDBYTES_OPTIONS[quantization]}{skipped})\n"
        options += f", quantization_config={quantization}"
    if usage.classifier:
        setup += (
            f'head = json.loads(Path("path/to/this/folder/{CLASSIFIER_CONFIG}").read_text())\n'
            'head["id2label"] = {int(index): name for index, name in head["id2label"].items()}\n'
        )
        options += f"{'' if usage.patches_config else ', **head'}, ignore_mismatched_sizes=True"
        if usage.classifier.pad_token_id is not None:  # A multimodal model reads it from its nested config.
            changes += 'base.config.get_text_config().pad_token_id = head["pad_token_id"]\n'
    if usage.patches_config:
        imports = f"AutoConfig, {imports}"
        setup += (
            f'config = AutoConfig.from_pretrained("path/to/the/base/model"{trust})\n'
            'settings, _ = config.get_config_dict("path/to/the/base/model")\n'
            f'settings |= json.loads(Path("path/to/this/folder/{CONFIG_PATCH}").read_text())\n'
        )
        options += f", config=config.from_dict(settings{' | head' if usage.classifier else ''})"
    standard = "import json\nfrom pathlib import Path\n\n" if usage.classifier or usage.patches_config else ""
    return (
        f"{standard}from peft import PeftModel\nfrom transformers import {imports}\n\n{setup}"
        f'base = {name}.from_pretrained("path/to/the/base/model"{options})\n{changes}'
        'model = PeftModel.from_pretrained(base, "path/to/this/folder")'
    )


def _code(text: str) -> str:
    """Returns the text as a Markdown code span that it cannot break out of."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{printable(' '.join(text.split()))}{padding}{fence}"
