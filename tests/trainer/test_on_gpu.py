"""`pytest -m gpu`: the real kernels and the real training step, on the cards of this machine.

Each test also has a twin on the CPU, which keeps this code running where there is no card. The twin leaves out cases
that the tests in numerics/ have. Nothing here may compute in the test process itself: see conftest.py.
"""

import json
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune_api.kernels import AttentionNeeds, candidates, has_bf16, obstacle
from finetune_trainer.base.devices import DTYPES, gpu_architecture_of
from finetune_trainer.base.mesh import new_host_axis
from finetune_trainer.checks.kernel_choice import ADAPTERS, is_installed
from finetune_trainer.doctor import device_checks
from finetune_trainer.generation.mode_check import answered, find_decoding_mode
from finetune_trainer.generation.requests import Request, prompt_document
from finetune_trainer.generation.sampler import Sampler
from finetune_trainer.generation.training_model import generate_with_trained_weights
from finetune_trainer.model.heads.language import StockForward
from support.architectures import load_stock
from support.classifiers import stock_classifier, stock_scores
from support.data import jsonl
from support.distillation import distillation_job, plain_loss, reverse_kl, trained_rows
from support.engines import Case
from support.half_precision import HalfPrecisionCase
from support.mixtures import ON_EXPERTS, Mixture
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.reinforcement import GROUP_SIZE, grpo_job, plain_step, samples_by_step
from support.runs import TinyJob
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([2, 300, 5, 131, 64])
GPU_FUSED = ["rms-norm", "gated-activation", "rope", "cross-entropy"]


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    architecture: str
    ranks: int
    installed: list

    @property
    def on_gpu(self):
        return self.device.type != "cpu"

    @property
    def half(self):
        return "bf16" if has_bf16(self.architecture) else "fp16"

    @property
    def backend(self):
        return "cpu:gloo,cuda:nccl" if self.on_gpu else "gloo"

    def run(self, job):
        """On a GPU, the launcher and the ranks are new programs, as they read its settings while they import."""
        options = "--processes", str(self.ranks)
        if self.on_gpu:
            subprocess.run(job.command(*options), check=True)
        else:
            job.run(*options)

    def plan(self, precision, context=1, softcap=False, **fields):
        """The planner's first kernel, and the one that must then run, given what is installed."""
        if max(context, fields.get("expertParallel", 1)) > self.ranks:
            pytest.skip("context and expert parallelism need two GPUs")
        needs = AttentionNeeds(precision, head_size=16, softcap=softcap)
        ranked = candidates(self.architecture, needs)
        expected = next(name for name in ranked if name in self.installed)
        if expected == "sdpa" and not obstacle("torch_varlen", self.architecture, needs):
            expected = "torch_varlen"
        vendor = ("amd" if torch.version.hip else "nvidia") if self.on_gpu else "cpu"
        plan = {"vendor": vendor, "precision": precision, "attention": ranked[0], "contextParallel": context}
        return plan | fields, expected


def on_hardware(names, cases, only_on_gpu):
    on_gpu = [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in (*cases, *only_on_gpu)]
    on_cpu = [pytest.param("cpu", *case, marks=pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize(("hardware", *names), on_gpu + on_cpu, indirect=["hardware"], ids=str)


@pytest.fixture(
    scope="module", params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)
def hardware(request):
    def look():
        device = torch.device(request.param)
        ranks = 2 if device.type == "cpu" else min(torch.cuda.device_count(), 2)
        assert ranks, "these tests need a GPU"
        return Hardware(device, gpu_architecture_of(device), ranks, [name for name in ADAPTERS if is_installed(name)])

    return run_ranks(1, look)[0]


def test_each_installed_kernel_is_right_wherever_the_table_says_that_it_runs(hardware):
    def check_all():
        device, dtype = torch.device(hardware.device.type, 0 if hardware.on_gpu else None), DTYPES[hardware.half]
        usable = [name for name in hardware.installed if device_checks.serves(name, device, dtype)]
        return {name: device_checks.check_attention(name, device, dtype) for name in usable}

    (checked,) = run_ranks(1, check_all)

    assert {hardware.plan(hardware.half)[1], "sdpa", "eager"} <= checked.keys()


@on_hardware(("family", "context"), [("mistral", 2)], only_on_gpu=[("llama", 1), ("gemma2", 1), ("mixtral", 1)])
def test_fp32_matches_stock(hardware, tmp_path, family, context):
    plan, kernel = hardware.plan("fp32", context, softcap=family == "gemma2", microBatchTokens=512)

    record = Case(save_tiny_model(tmp_path, family), ROWS, plan=plan).train(hardware.ranks, backend=hardware.backend)

    assert record.runtime.attention == kernel
    assert_matches_stock(record.result(), run_ranks(1, stock_step, tiny_model(family), ROWS)[0])


@on_hardware(
    ("family", "lora", "layout"),
    [
        ("llama", True, {"precision": "fp16", "activationCheckpointing": True}),
        ("mistral", False, {"context": 2, "keepGathered": True}),
        ("gemma2", True, {"softcap": True}),
        ("nemotron_h", False, {}),
        ("nemotron_h", True, {"context": 2, "activationCheckpointing": True}),
        ("qwen3_5_text", False, {"context": 2}),
    ],
    only_on_gpu=[("llama", False, {}), ("llama", True, {"shardSize": 1})],
)
def test_half_precision_matches_stock_on_the_best_kernel(hardware, tmp_path, family, lora, layout):
    plan, kernel = hardware.plan(**{"precision": hardware.half} | layout)
    run_ranks(1, save_tiny_model, tmp_path, family)  # Importing the Mamba kernels can initialise the GPU.
    case = HalfPrecisionCase(tmp_path, lora, plan)

    runtime, too_far = case.compare(hardware.ranks, backend=hardware.backend)

    assert (runtime.attention, runtime.packing, too_far) == (kernel, True, {})
    assert ("lora" in runtime.fused_layers) == lora
    if hardware.on_gpu and family not in ("nemotron_h", "qwen3_5_text"):
        assert set(GPU_FUSED) <= set(runtime.fused_layers), runtime.notes


@on_hardware(("lora",), [], only_on_gpu=[(None,), (ON_EXPERTS,)])
def test_divided_experts_match_stock(hardware, tmp_path, lora):
    plan, _ = hardware.plan("fp32", expertParallel=2, activationCheckpointing=True)
    mixture = Mixture("qwen3_moe", plan, lora)
    in_half_precision = replace(mixture, plan=hardware.plan(hardware.half, expertParallel=2)[0])
    cases = run_ranks(1, lambda: [mixture.case(tmp_path), in_half_precision.case(tmp_path)])[0]

    # The half-precision case is compared with stock by its start-up check, which must not fall back.
    record, half = run_ranks(2, lambda: [case.record() for case in cases], backend=hardware.backend)[0]

    assert run_ranks(1, mixture.differences, record) == [[]]
    assert half.steps[0].loss == pytest.approx(record.steps[0].loss, rel=0.02)
    assert not any(note.startswith("Training without") or "expert" in note for note in half.runtime.notes)


@pytest.mark.parametrize(("family", "lora"), [("gpt_oss", None), ("qwen3_moe", ON_EXPERTS)])
def test_a_mixture_matches_stock_with_the_fused_experts(hardware, tmp_path, family, lora):
    plan, _ = hardware.plan("fp32", activationCheckpointing=True)
    mixture = Mixture(family, plan | {"attention": "eager"}, lora)

    record = mixture.case(tmp_path).train(hardware.ranks, backend=hardware.backend)

    assert run_ranks(1, mixture.differences, record) == [[]]
    assert bool({"experts", "expert-activation"} & set(record.runtime.fused_layers)) == hardware.on_gpu
    assert not any("expert" in note for note in record.runtime.notes)


@on_hardware(("quantization",), [("nf4",)], only_on_gpu=[("int8",)])
def test_a_quantized_mixture_with_adapted_experts_passes_its_start_up_check(hardware, tmp_path, quantization):
    """That check compares the device's kernels with the format's definition, and a step with stock PEFT's."""
    plan, _ = hardware.plan(hardware.half, activationCheckpointing=True)
    spec = {"model": {"quantization": quantization}, "lora": {"rank": 4, "experts": True}, "training": {"epochs": 2}}
    widths = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 64}

    case = Case(save_tiny_model(tmp_path, "mixtral", **widths), ROWS[2:], spec, plan)
    first, second = case.train(hardware.ranks, backend=hardware.backend).steps

    assert second.loss < first.loss


@pytest.mark.parametrize("context", [1, 2])
def test_shared_prefixes_give_the_loss_of_separate_examples(hardware, tmp_path, context):
    ((prefix, _),) = random_rows([150], seed=1)
    rows = [(prefix + ids, [-100] * len(prefix) + labels) for ids, labels in ROWS[2:]]
    plan, kernel = hardware.plan(hardware.half, context, microBatchTokens=512)

    record = Case(save_tiny_model(tmp_path), rows, plan=plan).train(hardware.ranks, backend=hardware.backend)

    loss, gradients = run_ranks(1, stock_step, tiny_model(), rows)[0]
    found, expected = (torch.cat([g.flatten() for g in own.values()]) for own in (record.gradients[0], gradients))
    assert (record.runtime.attention, record.runtime.shared_prefixes) == (kernel, True)
    assert record.steps[0].loss == pytest.approx(loss, rel=1e-2)
    assert (found - expected).norm() <= 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("family", "lora", "keep_gathered"), [("llama", True, True), ("mixtral", False, True), ("nemotron_h", False, False)]
)
def test_sampled_answers_have_the_log_probabilities_of_stock(hardware, tmp_path, family, lora, keep_gathered):
    plan, _ = hardware.plan(hardware.half, sampling={"batchTokens": 1024, "keepGathered": keep_gathered})
    run_ranks(1, save_tiny_model, tmp_path, family)
    case = Case(tmp_path, ROWS[2:], {"lora": {"rank": 4}} if lora else {}, plan)
    prompts = [prompt_document([5, 6, *ids]) for ids, _ in random_rows([3, 30, 21])]

    def sample_and_compare():
        engine, peers = case.engine(), new_host_axis()
        mode, _ = find_decoding_mode(engine.miniature, engine.build.settings.attention, peers)
        sampler = Sampler(engine.build.hf_model, mode, range(0, 512, 9), 1024)
        requests = [Request(prompt, 6, seeds=(1, 2)) for prompt in prompts[peers.rank :]]
        results = generate_with_trained_weights(
            engine.build, mode.attention, peers, lambda: sampler.sample(requests, 1)
        )
        stock, gaps = tiny_model(family), []
        for request, answers in zip(requests, results, strict=True):
            for answer in answers:
                expected = StockForward(stock, [[answered(request.prompt, answer.ids)]]).token_logprobs()
                gaps += (expected - torch.tensor(answer.logprobs)).abs().tolist()
        return mode.caches, sum(gaps) / len(gaps)

    for caches, gap in run_ranks(hardware.ranks, sample_and_compare, backend=hardware.backend):
        assert caches
        assert gap < 0.05  # A token that saw a wrong context would be off by about 0.7.


def test_a_lora_job_saves_checkpoints_and_exports_what_it_trained(hardware, tmp_path):
    sections = {"lora": {"rank": 4}, "checkpoint": {"everySteps": 2}, "runtime": {"precision": hardware.half}}
    job = TinyJob.create(tmp_path, output={"merged": True}, **sections)

    hardware.run(job)

    def logits_of_base_adapter_and_merged():
        tokens = torch.arange(20)[None]
        base = AutoModelForCausalLM.from_pretrained(job.base, dtype=DTYPES[hardware.half]).float()  # As it trained.
        before = base(tokens).logits
        merged = AutoModelForCausalLM.from_pretrained(job.output / "merged", dtype=torch.float32)
        adapted = PeftModel.from_pretrained(base, job.output / "model", torch_device="cpu")
        return [logits.detach() for logits in (before, adapted(input_ids=tokens).logits, merged(tokens).logits)]

    before, adapted, merged = run_ranks(1, logits_of_base_adapter_and_merged)[0]
    assert job.record()["runtime"]["attention"] == hardware.plan(hardware.half)[1]
    assert len(job.checkpoints()) == 2
    assert (merged - adapted).norm() < 0.01 * (before - adapted).norm()


def test_a_grpo_job_trains_on_what_it_samples_and_leaves_its_reference_behind(hardware, tmp_path):
    training = {"reinforcement": {"groupSize": GROUP_SIZE, "kl": 0.5}}
    runtime = {"precision": hardware.half, "sampler": "builtin"}
    job = grpo_job(tmp_path, training=training, runtime=runtime, generation={"temperature": 0.8})

    hardware.run(job)

    def first_gradient_norm_of_stock():
        model = load_stock(job.base)
        weights = {name: own.detach().clone() for name, own in model.named_parameters()}
        _, gradients = plain_step(model, samples_by_step(job)[0], weights, weights, kl=0.5, temperature=0.8)
        return torch.nn.utils.get_total_norm(gradients.values()).item()

    first, second = job.metrics()
    assert first["gradNorm"] == pytest.approx(run_ranks(1, first_gradient_norm_of_stock)[0], rel=0.02)
    assert first["kl"] < 1e-3 < second["kl"]
    assert max(first["samplerGap"], second["samplerGap"]) < 0.05


def test_a_student_learns_from_a_teacher_on_its_own_samples(hardware, tmp_path):
    runtime = {"precision": hardware.half, "sampler": "builtin"}
    job = distillation_job(tmp_path, settings={"onPolicy": True}, runtime=runtime)

    hardware.run(job)

    def first_step_of_stock():
        student, teacher = load_stock(job.base), load_stock(tmp_path / "teacher")
        loss, _ = plain_loss(student, teacher, trained_rows(job)[0], reverse_kl)
        loss.backward()
        return loss.item(), torch.nn.utils.get_total_norm([own.grad for own in student.parameters()]).item()

    first = job.metrics()[0]
    assert (first["loss"], first["gradNorm"]) == pytest.approx(run_ranks(1, first_step_of_stock)[0], rel=0.02)


def test_a_reward_model_is_trained_and_then_grades_another_job(hardware, tmp_path):
    runtime = {"precision": hardware.half}
    reward = TinyJob.create(tmp_path, training={"objective": "reward", "epochs": 2}, runtime=runtime)
    pairs = [
        {"prompt": f"What is {n} and {n}?", "chosen": f"It is {2 * n}.", "rejected": "No" * n} for n in range(1, 9)
    ]
    (tmp_path / "rows.jsonl").write_text(jsonl(pairs))
    graders = [{"model": str(reward.output)}]
    policy = grpo_job(tmp_path / "policy", graders=graders, runtime=runtime | {"sampler": "builtin"})

    for job in (reward, policy):
        hardware.run(job)

    def scores_of_stock():
        model, tokenizer = stock_classifier(reward.output / "model"), AutoTokenizer.from_pretrained(reward.base)
        turns = ([("user", line["prompt"]), ("assistant", line["answer"])] for line in samples)
        chats = [[{"role": role, "content": text} for role, text in own] for own in turns]
        return stock_scores(model, tokenizer.apply_chat_template(chats, return_dict=False))[:, 0].tolist()

    samples = samples_by_step(policy)[0]
    found, expected = torch.tensor([[line["reward"] for line in samples], run_ranks(1, scores_of_stock)[0]])
    assert reward.metrics()[-1]["loss"] < 0.5 * reward.metrics()[0]["loss"]
    assert (found - expected).norm() < 0.1 * (expected - expected.mean()).norm()


def test_the_doctor_finds_nothing_wrong(hardware):
    command = [sys.executable, "-m", "finetune_cli", "doctor", "-o", "json", "--processes", str(hardware.ranks)]

    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)

    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    kernel = hardware.plan(report["precision"])[1]
    assert (result.returncode, [name for name, check in checks.items() if not check["passed"]]) == (0, []), report
    assert {"device access", f"attention {kernel}", "fused rms-norm", "checkpoint and resume"} <= checks.keys()
    assert ("collectives" in checks) == (hardware.ranks > 1)
    assert f"; {kernel}, with fused lora" in checks["LoRA"]["detail"]
    assert (report["device"] != "cpu") == hardware.on_gpu
    assert report["tokensPerSecond"] > 0
