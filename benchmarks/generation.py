"""The built-in sampler, on the model as a job holds it, beside transformers' own ways to generate.

Both sides run in one process, with the same threads, and take turns. Figures are medians of the rounds.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
import torch.distributed as dist
from processor import describe_processor
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
from workloads import download_model, words

from finetune_trainer.base.mesh import Axis
from finetune_trainer.generation.mode_check import find_decoding_mode
from finetune_trainer.generation.requests import Request, answer_seeds, prompt_document
from finetune_trainer.generation.sampler import GREEDY, Sampler
from finetune_trainer.generation.training_model import generate_with_trained_weights
from support.engines import Case
from support.stock import random_rows

BATCH_TOKENS = 32_768
GREEDY_PROMPTS, GREEDY_TOKENS = 64, 64
GROUP, GROUP_TOKENS, TEMPERATURE = 8, 32, 0.7
GROUP_QUESTIONS = [
    "Explain how a bicycle pump works.",
    "Tell a long story about a lighthouse keeper.",
    "Describe the water cycle in detail.",
    "List the steps for baking bread.",
]


class Ours:
    def __init__(self, folder):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        plan = {"sampling": {"batchTokens": BATCH_TOKENS, "keepGathered": True}}
        self.engine = Case(Path(folder), random_rows([8]), plan=plan).engine()
        self.mode, _ = find_decoding_mode(self.engine.miniature, self.engine.build.settings.attention, Axis())

    def sample(self, prompts, new_tokens, temperature, count, stops):
        build = self.engine.build
        sampler = Sampler(build.hf_model, self.mode, stops, BATCH_TOKENS)
        requests = [Request(own, new_tokens, answer_seeds(0, 1, own, count)) for own in map(prompt_document, prompts)]
        results = generate_with_trained_weights(
            build, self.mode.attention, Axis(), lambda: sampler.sample(requests, temperature)
        )
        return [answer.ids for answers in results for answer in answers]


def greedy_sides(ours, model, tokenizer, prompts):
    stop = tokenizer.eos_token_id

    def generate():
        padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        tokens = model.generate(**padded, max_new_tokens=GREEDY_TOKENS, do_sample=False)
        answers = tokens[:, padded.input_ids.size(1) :].tolist()
        return [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in answers]

    return {"ours": lambda: ours.sample(prompts, GREEDY_TOKENS, GREEDY, 1, {stop}), "generate": generate}


def group_sides(ours, model, tokenizer, prompts):
    """No answer stops early, so that every side generates the same number of tokens."""
    settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "max_new_tokens": GROUP_TOKENS}
    settings |= {"num_return_sequences": GROUP, "pad_token_id": tokenizer.pad_token_id}

    def generate():
        padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        return model.generate(**padded, eos_token_id=None, **settings)[:, padded.input_ids.size(1) :].tolist()

    def generate_batch():
        paging = ContinuousBatchingConfig(page_size=16, num_blocks=256, max_batch_tokens=256, seed=0)
        config = GenerationConfig(eos_token_id=-1, **settings)
        results = model.generate_batch(prompts, config, continuous_batching_config=paging, warmup=False)
        return [result.generated_tokens for result in results.values()]

    sides = {"ours": lambda: ours.sample(prompts, GROUP_TOKENS, TEMPERATURE, GROUP, ())}
    return sides | {"generate": generate, "generate_batch": generate_batch}


def compare(title, sides, rounds):
    seconds, answers = {name: [] for name in sides}, {}
    for _ in range(rounds):
        for name, run in sides.items():
            started = time.perf_counter()
            answers[name] = run()
            seconds[name].append(time.perf_counter() - started)
    print(title)
    for name, times in seconds.items():
        tokens = sum(map(len, answers[name]))
        print(f"  {name:15} {median(times):6.1f} s ({min(times):.1f} to {max(times):.1f}) for {tokens:,} tokens")
    ours, *stock = map(median, seconds.values())
    print(f"  Ours is {min(stock) / ours:.2f} times as fast as the fastest other")
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with a question column, such as GSM8K; else random words")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    random.seed(0)
    questions = [words(random.randint(10, 120)) for _ in range(GREEDY_PROMPTS)]
    if options.data:
        questions = [json.loads(line)["question"] for line in options.data.read_text().splitlines()[:GREEDY_PROMPTS]]
    folder = download_model()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    ours, model = Ours(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def prompts_of(texts):
        chats = [[{"role": "user", "content": text}] for text in texts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    print(describe_processor().partition(" cores")[0], "cores")
    title = f"{len(GROUP_QUESTIONS)} prompts x {GROUP} answers x {GROUP_TOKENS} tokens"
    compare(title, group_sides(ours, model, tokenizer, prompts_of(GROUP_QUESTIONS)), options.rounds)
    prompts = prompts_of(questions)
    title = f"Greedy answers to {len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens"
    answers = compare(title, greedy_sides(ours, model, tokenizer, prompts), options.rounds)
    equal = sum(own == stock for own, stock in zip(answers["ours"], answers["generate"], strict=True))
    print(f"  {equal} of {len(prompts)} answers are equal, token for token")
    sys.exit(equal < len(prompts))


if __name__ == "__main__":
    main()
