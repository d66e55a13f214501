"""Jobs that are only prepared: a folder with a tokenizer, token weights and some rows."""

import json
import re
from itertools import groupby

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.records import open_prepared
from support.tokenizers import save_tiny_tokenizer


def save_model_stub(folder, *, head=None, **config):
    """Enough of a model to prepare for, made without torch."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {"model_type": "llama", "vocab_size": 512, "hidden_size": 16, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    embedding = np.random.default_rng(0).normal(size=(512, 16)).astype(np.float32)
    tensors = {"model.embed_tokens.weight": embedding, "model.layers.0.mlp.up_proj.weight": embedding[:32]}
    save_file(tensors | ({} if head is None else {"lm_head.weight": head}), folder / "model.safetensors")
    return folder


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(*turns, **fields):
    """A row from turns such as "user: Hello", or whole messages."""
    split = (
        turn if isinstance(turn, dict) else dict(zip(("role", "content"), turn.split(": ", 1), strict=True))
        for turn in turns
    )
    return {"messages": list(split), **fields}


def pairs(count):
    return [{"prompt": f"Question {number}", "completion": f"Answer {number}"} for number in range(count)]


class DataJob:
    def __init__(self, folder, **tokenizer):
        self.folder = folder
        self.model = save_tiny_tokenizer(save_model_stub(folder / "model"), **tokenizer)
        self.output = folder / "output"

    def assignment(self, content=None, name="rows.jsonl", owner="job-uid", **sections):
        """`content` is rows, text or bytes for the file `name`. `sections` are merged into the spec."""
        if content is not None:
            content = jsonl(content) if isinstance(content, list) else content
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        uris = {"model": self.model, "dataset": self.folder / name, "output": self.output}
        spec = sections | {key: {"uri": str(uri)} | sections.get(key, {}) for key, uri in uris.items()}
        return Assignment(name="job", owner=owner, spec=spec, claims={"data": str(self.folder)})

    def prepare(self, *arguments, **sections):
        assignment = self.assignment(*arguments, **sections)
        prepare(assignment)
        return open_prepared(assignment)

    def refusal(self, *arguments, **sections):
        with pytest.raises(JobError) as raised:
            self.prepare(*arguments, **sections)
        return raised.value

    def prepare_without(self, words, *arguments, **sections):
        """Prepares what is refused until dataset.ignore has exactly these words."""
        assert self.refusal(*arguments, **sections).message.endswith(f"ignore: [{', '.join(words)}]")
        return self.prepare(*arguments, **sections | {"dataset": sections.get("dataset", {}) | {"ignore": words}})


def marked(prepared, examples=None):
    """Each sequence as text, with its trained tokens between « and »."""
    tokenizer = Tokenizer.from_file(str(prepared.tokenizer_dir / "tokenizer.json"))

    def stretches(sequence):
        for trained, run in groupby(zip(*sequence, strict=True), key=lambda pair: pair[1] != IGNORED):
            text = tokenizer.decode([int(token) for token, _ in run], skip_special_tokens=False)
            yield f"«{text}»" if trained else text

    examples = prepared.train if examples is None else examples
    return ["".join(stretches(sequence)) for example in examples for sequence in example]


def trained(prepared):
    """The trained stretches of all examples."""
    return [stretch for text in marked(prepared) for stretch in re.findall("«(.*?)»", text, re.DOTALL)]


def warned(prepared, words):
    return any(words in warning for warning in prepared.facts.data.warnings)


@pytest.fixture
def job(tmp_path):
    return DataJob(tmp_path)
