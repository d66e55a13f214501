"""The sampler on stock models, beside transformers' own `generate` and a plain forward pass."""

import numpy as np
import pytest
import torch
from transformers.cache_utils import Cache

from finetune_api.spec.grading import Grader
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.mesh import Axis
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.data.prompt_rows import PromptRow
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.generation.batching import BatchLimits, form_batches
from finetune_trainer.generation.decoding import DecodingMode
from finetune_trainer.generation.mode_check import find_decoding_mode
from finetune_trainer.generation.requests import Answer, Request, answer_seeds, prompt_document
from finetune_trainer.generation.sampler import GREEDY, Sampler
from finetune_trainer.generation.text import AnswerText
from finetune_trainer.grading.graders import Graders
from finetune_trainer.grading.grades import Completion
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from support.models import save_tiny_model, tiny_model
from support.tokenizers import CHATML, save_tiny_tokenizer

_RANDOM = np.random.RandomState(0)
PROMPTS = [[8, 9, *_RANDOM.randint(5, 512, length).tolist()] for length in (1, 38, 15, 15, 26, 7)]
STOPS = set(range(0, 512, 9))
"""So many stop tokens end the answers at different steps."""
PADDED, UNPADDED = DecodingMode("eager"), DecodingMode("eager", pads=False)
JOINED = DecodingMode("eager", joins=True)
UNCACHED = DecodingMode("eager", caches=False, pads=False)


def sample(model, prompts=PROMPTS, temperature=GREEDY, count=1, mode=PADDED, batch_tokens=4096, step=1):
    documents = list(map(prompt_document, prompts))
    requests = [Request(prompt, 12, answer_seeds(0, step, prompt, count)) for prompt in documents]
    return Sampler(model.eval(), mode, STOPS, batch_tokens).sample(requests, temperature)


def ids_of(results):
    return [[answer.ids for answer in answers] for answers in results]


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *((family, PADDED) for family in ("llama", "gemma2", "gpt_oss", "qwen3_5_text", "lfm2", "gpt2", "phi3")),
        *((family, JOINED) for family in ("llama", "gpt2", "phi3", "mixtral")),
        ("llama4_text", UNPADDED),
        ("phi3", UNCACHED),
    ],
)
def test_greedy_answers_equal_stocks_for_each_prompt_alone(family, mode):
    """Phi-3's LongRoPE switches at 32 tokens, so its prompts are short, long, and growing past that length."""
    model = tiny_model(family, tie_word_embeddings=False).eval()  # A tied random model only repeats its last token.
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": list(STOPS)}
    expected = [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in PROMPTS]

    results = sample(model, mode=mode)

    assert ids_of(results) == [[ids] for ids in expected]
    assert [answer.is_complete for (answer,) in results] == [ids[-1] in STOPS for ids in expected]
    assert len(set(map(len, expected))) > 1


@pytest.mark.parametrize("family", ["mistral", "nemotron_h", "mixtral"])
@torch.no_grad()
def test_sampled_log_probabilities_are_those_of_a_plain_forward_pass(family):
    model = tiny_model(family)

    for prompt, answers in zip(PROMPTS, sample(model, temperature=0.7, count=3), strict=True):
        for answer in answers:
            logits = model(torch.tensor([prompt + answer.ids])).logits[0, len(prompt) - 1 : -1]
            expected = (logits / 0.7).log_softmax(dim=1)[range(len(answer.ids)), answer.ids]
            assert answer.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_mixture_whose_config_asks_for_the_routers_loss_is_decoded_in_padded_batches():
    assert ids_of(sample(tiny_model("mixtral", output_router_logits=True))) == ids_of(sample(tiny_model("mixtral")))


@torch.no_grad()
def test_tokens_are_drawn_as_often_as_the_model_says():
    model, draws = tiny_model(initializer_range=0.3), 4000
    expected = (model(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.7).softmax(dim=0) * draws

    (answers,) = Sampler(model, PADDED, (), 4096).sample([Request(prompt_document(PROMPTS[0]), 1, range(draws))], 0.7)

    counts = torch.bincount(torch.tensor([answer.ids[0] for answer in answers]), minlength=len(expected))
    common = expected > 20
    assert common.sum() > 10
    assert ((counts - expected)[common].abs() < 4 * expected[common].sqrt()).all()


def test_the_draws_follow_from_the_seed_the_step_the_prompt_and_the_answers_number_alone():
    model = tiny_model()
    together = ids_of(sample(model, temperature=1, count=4))

    assert ids_of(sample(model, PROMPTS[::-1], 1, count=4, batch_tokens=60)) == together[::-1]
    assert ids_of(sample(model, PROMPTS[2:3], 1, count=2, mode=UNCACHED)) == [together[2][:2]]
    others = ids_of(sample(model, temperature=1, count=4, step=2))
    assert len({tuple(ids) for answers in together + others for ids in answers}) > 40


def test_a_prompt_is_computed_once_and_a_finished_answer_leaves_the_batch():
    model, shapes = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))

    lengths = [len(ids) for answers in ids_of(sample(model, PROMPTS[2:4], 1, count=8)) for ids in answers]

    assert shapes == [(2, 17), *((sum(length > done for length in lengths), 1) for done in range(1, max(lengths)))]
    assert shapes[-1][0] < 12


def test_joined_prompts_have_their_common_prefix_computed_once_and_little_padding():
    model, shapes = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    prompts = [[*range(10, 40), *[token] * length] for token, length in ((5, 100), (6, 4), (7, 98), (8, 5))]

    joined = ids_of(sample(model, prompts, mode=JOINED))

    assert shapes[:4] == [(1, 30), (2, 100), (2, 5), (4, 1)]
    assert joined == ids_of(sample(model, prompts, mode=UNCACHED))


def test_batches_hold_every_prompt_once_and_stay_within_their_tokens():
    random = np.random.RandomState(0)
    lengths, answers = random.randint(1, 300, 200).tolist(), random.randint(1, 4, 200).tolist()

    batches = form_batches(lengths, answers, 20, BatchLimits(tokens=4000, pads=True, step_cost=512))

    assert sorted(index for batch in batches for index in batch) == list(range(200))
    sizes = [sum(answers[index] for index in batch) * (lengths[batch[0]] + 20) for batch in batches]
    assert max(sizes) <= 4000
    assert min(sizes[:-1]) > 3000


def decoding_mode(folder, family):
    architecture = find_architecture(save_tiny_model(folder, family), CAUSAL_LM, trust_remote_code=False)
    return find_decoding_mode(MiniatureCheck(architecture, ()), PACKED_ATTENTION, Axis())


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llama", DecodingMode("sdpa", joins=True)),
        ("mistral", DecodingMode("sdpa")),
        ("gemma2", PADDED),  # SDPA has no soft cap.
        ("llama4_text", DecodingMode("sdpa", pads=False)),  # It scales attention by a position that counts the padding.
    ],
)
def test_each_model_gets_the_fastest_mode_in_which_it_is_right(tmp_path, family, mode):
    found, notes = decoding_mode(tmp_path, family)

    assert (found, bool(notes)) == (mode, not mode.pads)


def test_a_cache_that_mixes_up_its_sequences_is_not_used(tmp_path, monkeypatch):
    reorder = Cache.reorder_cache
    monkeypatch.setattr(Cache, "reorder_cache", lambda cache, indices: reorder(cache, indices.flip(0)))

    mode, (note,) = decoding_mode(tmp_path, "llama")

    assert mode == UNCACHED
    assert "without a KV cache" in note


def test_an_answers_text_keeps_special_tokens_but_not_what_the_template_puts_around_it(tmp_path):
    framed = "{{ '<|start|>' + message.content + '<|done|>' if message.role == 'assistant' else message.content }}"
    template = CHATML.replace("+ message.content + ", f"}}}}{framed}{{{{ ")
    save_tiny_tokenizer(
        save_tiny_model(tmp_path), chat_template=template, extra_tokens=["<|start|>", "<|done|>", "<b>"]
    )
    tokenizer = Tokenizer(tmp_path, ModelSpec(uri="model"))

    def text_of(generated, is_complete):
        return AnswerText(tokenizer, is_chat=True)(Answer(tokenizer.encode(generated), is_complete=is_complete))

    assert text_of("Let me think.<|start|>yes <b><|done|><|im_end|>", is_complete=True) == "yes <b>"
    assert text_of("no, and", is_complete=False) == "no, and"


def template(prompt_ends, answer_starts):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.role == 'assistant' %}}{answer_starts}{{% endif %}}{{{{ m.content }}}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt_ends}{{% endif %}}"
    )


@pytest.mark.parametrize(
    ("chat_template", "reasoning", "then", "text"),
    [
        (template("<think>\n", ""), "It may be 4", "</think>It is 4", "It may be 4</think>It is 4"),
        (template("<think>\n", "<think>\n</think>"), "It may be 4", "</think>It is 4", "It may be 4</think>It is 4"),
        (template("", "<|channel|>final:"), "<|channel|>analysis:It may be 4", "<|channel|>final:It is 4", "It is 4"),
    ],
    ids=["like DeepSeek-R1", "like Qwen3-Thinking", "like gpt-oss"],
)
def test_reasoning_that_is_truncated_is_not_graded_as_the_answer(tmp_path, chat_template, reasoning, then, text):
    save_tiny_tokenizer(save_tiny_model(tmp_path), chat_template=chat_template, extra_tokens=["<|channel|>"])
    tokenizer = Tokenizer(tmp_path, ModelSpec(uri="model"))
    chat, text_of = [{"role": "user", "content": "2 + 2?"}], AnswerText(tokenizer, is_chat=True)
    prompt = tokenizer.stock.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    row = PromptRow(file="f", line=1, place="f", example=0, prompt_ids=prompt, prompt=chat, expected="4", columns={})
    answers = [Answer(tokenizer.encode(reasoning)), Answer(tokenizer.encode(reasoning + then))]
    answers.append(Answer(tokenizer.encode("4<|im_end|>"), is_complete=True))
    completions = [Completion(row, text_of(own), own.ids, text_of.ends_in_reasoning(prompt, own)) for own in answers]

    with Graders([Grader(builtin="number")], None) as graders:
        grades = graders.grade(completions, step=0, total_steps=1)

    assert [grade.score for grade in grades] == [0, 1, 1]
    assert completions[1].text == text
