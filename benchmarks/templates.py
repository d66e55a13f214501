"""Run `finetune check` on seven kinds of chat under every chat template that the installed TRL ships, and judge each.

A family's own tokenizer is not at hand, so each template gets a byte-level one with the template's control tokens and
the stop tokens that the family declares.
"""

import argparse
import collections
import json
import re
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import yaml
from template_judge import faults
from transformers import AutoTokenizer

from support.commands import finetune
from support.tokenizers import save_tiny_tokenizer

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
CONTROL_TOKEN = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|\w+_of_turn|end_of_utterance)>"
)
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4|diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
"""By the start of a template's name. The first token is the tokenizer's eos_token."""


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def with_calls(*suffixes, **fields):
    ids = [f"call0000{suffix}" for suffix in suffixes]
    functions = [{"name": "functionZz", "arguments": {"place": f"argument{suffix}Zz"}} for suffix in suffixes]
    calls = [{"id": id_, "type": "function", "function": f} for id_, f in zip(ids, functions, strict=True)]
    results = [message("tool", f"result{id_[-1]}Zz", tool_call_id=id_, name="functionZz") for id_ in ids]
    schema = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}}
    tool = {"type": "function", "function": {"name": "functionZz", "description": "Looks", "parameters": schema}}
    return {
        "messages": [QUESTION, message("assistant", "", tool_calls=calls, **fields), *results, ANSWER],
        "tools": [tool],
    }


QUESTION, ANSWER = message("user", "questionZz?"), message("assistant", "answerZz.")
NEXT_QUESTION, NEXT_ANSWER = message("user", "questionbZz?"), message("assistant", "answerbZz.")
REASONED, NEXT_REASONED = ANSWER | {"reasoning_content": "thoughtZz"}, NEXT_ANSWER | {"reasoning_content": "thoughtbZz"}
CHATS = {
    "plain": {"messages": [QUESTION, ANSWER]},
    "multi-turn": {"messages": [QUESTION, ANSWER, NEXT_QUESTION, NEXT_ANSWER]},
    "system": {"messages": [message("system", "systemZz."), QUESTION, ANSWER]},
    "reasoning": {"messages": [QUESTION, REASONED, NEXT_QUESTION, NEXT_REASONED]},
    "one call": with_calls("a"),
    "several calls": with_calls("a", "b"),
    "reasoning and a call": with_calls("a", reasoning_content="thoughtZz"),
}


def save_model(folder, template, stops):
    tokens = dict.fromkeys([*stops, *CONTROL_TOKEN.findall(template)])
    save_tiny_tokenizer(folder, chat_template=template, eos_token=stops[0], extra_tokens=tokens)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = {"model_type": "llama", "max_position_embeddings": 2**15}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}))
    return tokenizer


def judge(path, folder):
    """For each kind of chat: a verdict, and the warnings, the refusal or the faults."""
    stops = next(stops for start, stops in STOPS.items() if re.match(start, path.stem))
    tokenizer = save_model(folder / "model", path.read_text(encoding="utf-8"), stops)
    for kind, row in CHATS.items():
        (folder / "row.jsonl").write_text(json.dumps(row))
        code, printed, error = check(folder, {})
        line = re.search(r"ignore: \[.*\]", error) if code == 2 else None
        if line:
            code, printed, error = check(folder, yaml.safe_load(line[0]))
        if code:
            yield kind, "refused" if code == 2 else "crashed", [error.strip()]
            continue
        report = json.loads(printed)
        # A warning does not excuse a loss. Only the user's consent does, and it must not be asked for without cause.
        excuses = [warning for warning in report["warnings"] if "template drops" not in warning]
        unexcused = list(faults(tokenizer, stops, row, report | {"warnings": excuses}))
        if found := list(faults(tokenizer, stops, row, report)) if line else unexcused:
            yield kind, "silently wrong", found
        elif line:
            lists_tools = "Looks" in json.dumps(report["samples"])
            is_needed = unexcused or ("tools" in row and not lists_tools)
            yield kind, "needs consent" if is_needed else "refused without cause", report["warnings"]
        else:
            yield kind, "adapted" if report["warnings"] else "as written", report["warnings"]


def check(folder, dataset):
    spec = {"model": {"uri": "model"}, "dataset": {"uri": "row.jsonl"} | dataset, "output": {"uri": "output"}}
    manifest = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "spec": spec}
    (folder / "job.yaml").write_text(yaml.safe_dump(manifest))
    return finetune("check", "-f", folder / "job.yaml", "-o", "json", "--samples", 9)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="only the templates whose names match this glob")
    paths = sorted(TEMPLATES.glob(f"{parser.parse_args().pattern}.jinja"))
    counts = collections.Counter()
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            for kind, verdict, remarks in judge(path, Path(folder)):
                counts[kind, verdict] += 1
                print(path.stem, kind, verdict, *remarks, sep="\t", flush=True)
    verdicts = (
        "as written",
        "adapted",
        "needs consent",
        "refused",
        "refused without cause",
        "crashed",
        "silently wrong",
    )
    print(f"\n| {len(paths)} templates | {' | '.join(verdicts)} |\n" + "|---" * (1 + len(verdicts)) + "|")
    for kind in CHATS:
        print(f"| {kind} | {' | '.join(str(counts[kind, verdict]) for verdict in verdicts)} |")
    sys.exit(1 if any(verdict in verdicts[-3:] for _, verdict in counts) else 0)


if __name__ == "__main__":
    main()
