"""A 4-bit base gives the loss and the gradients of bitsandbytes with PEFT, and LoRA on experts those of PEFT."""

from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from finetune_api.errors import JobError
from finetune_trainer.kernels import nf4
from finetune_trainer.kernels.nf4_weight import Nf4Weight
from finetune_trainer.model import loading
from support.engines import Case, use_gpu_fusions
from support.models import save_tiny_model, tiny_model
from support.pairs import random_pairs, stock_preference
from support.quantized import WIDE, load_in_nf4, round_experts_to_nf4, with_peft
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([2, 45, 5, 31, 18])
LORA = {"rank": 4, "alpha": 8}
NF4 = {"model": {"quantization": "nf4"}, "lora": LORA}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    ("ranks", "plan"),
    [
        (1, {}),
        (2, {"shardSize": 1}),
        (3, {"activationCheckpointing": True}),
        (2, {"contextParallel": 2}),
    ],
    ids=["one", "replicas", "three shards that recompute", "cp2"],
)
def test_a_4_bit_base_matches_bitsandbytes_also_after_an_evaluation(tmp_path, monkeypatch, ranks, plan):
    use_gpu_fusions(monkeypatch)
    stock, adapters = with_peft(load_in_nf4(save_tiny_model(tmp_path, **WIDE)), "all-linear")
    record = Case(tmp_path, ROWS, NF4, plan, eval_rows=ROWS, adapters=adapters).train(ranks)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    assert "lora" in record.runtime.fused_layers
    assert not record.runtime.notes


def test_gpt_2_is_quantized_along_its_inputs_as_in_bitsandbytes(tmp_path):
    save_tiny_model(tmp_path, "gpt2", n_embd=64, n_head=4)
    stock, adapters = with_peft(load_in_nf4(tmp_path), "all-linear")

    assert_matches_stock(Case(tmp_path, ROWS, NF4, adapters=adapters).train(2).result(), stock_step(stock, ROWS))


def test_dpo_takes_the_4_bit_base_as_its_reference(tmp_path):
    pairs = random_pairs([(30, 5, 9), (1, 1, 20), (14, 25, 2)])
    training = {"objective": "dpo", "epochs": 2, "learningRate": 1e-3}
    record = Case(save_tiny_model(tmp_path, **WIDE), pairs, NF4 | {"training": training}).train()

    model, _ = with_peft(load_in_nf4(tmp_path), "all-linear")
    model.load_state_dict(record.weights[1], strict=False)
    loss, _ = stock_preference(model, load_in_nf4(tmp_path), pairs, "dpo")
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert_matches_stock(record.result(2), (loss.item(), gradients))


def test_a_width_of_no_whole_blocks_is_left_as_it_is_and_named(tmp_path):
    save_tiny_model(tmp_path, **WIDE | {"intermediate_size": 96})
    stock = load_in_nf4(tmp_path, llm_int8_skip_modules=["down_proj", "lm_head"])
    stock, adapters = with_peft(stock, "all-linear")
    record = Case(tmp_path, ROWS, NF4, adapters=adapters).train()

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    (note,) = record.runtime.notes
    assert "2 weights with 12,288 parameters, such as model.layers.0.mlp.down_proj.weight" in note


@pytest.mark.parametrize(
    ("family", "quantized", "ranks", "plan"),
    [
        ("mixtral", False, 2, {"contextParallel": 2}),
        ("gpt_oss", True, 3, {"activationCheckpointing": True}),
        ("llama4_text", True, 1, {}),
    ],
)
def test_adapters_on_experts_match_pefts_target_parameters(tmp_path, family, quantized, ranks, plan):
    """With three ranks, the last holds none of the four experts."""
    save_tiny_model(tmp_path, family, **WIDE)
    stock = tiny_model(family, **WIDE)
    if quantized:
        stock = round_experts_to_nf4(load_in_nf4(tmp_path))
    stock, adapters = with_peft(stock, ATTENTION, STACKS)
    spec = (NF4 if quantized else {}) | {"lora": LORA | {"experts": True, "targetModules": ATTENTION}}
    record = Case(tmp_path, ROWS, spec, plan, adapters=adapters).train(ranks)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    assert not any("experts" in note for note in record.runtime.notes)


def test_a_mixture_is_quantized_but_for_its_routers_and_is_told_of_lora_on_experts(tmp_path):
    stock = round_experts_to_nf4(load_in_nf4(save_tiny_model(tmp_path, "mixtral", **WIDE)))
    stock, adapters = with_peft(stock, ATTENTION)
    record = Case(tmp_path, ROWS, NF4, adapters=adapters).train(2)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    assert any("Set lora.experts to true" in note for note in record.runtime.notes)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_backward_pass_keeps_no_copy_of_a_weight(tmp_path, quantized):
    save_tiny_model(tmp_path, "mixtral", **WIDE)
    spec = (NF4 if quantized else {}) | {"lora": LORA | {"experts": True}}

    def largest_kept():
        trainer = Case(tmp_path, random_rows([5]), spec, {"precision": "bf16"}).trainer()
        held = {weight.untyped_storage().data_ptr() for weight in trainer.engine.model.parameters()}
        sizes = []

        def note(tensor):
            if not isinstance(tensor, Nf4Weight) and tensor.untyped_storage().data_ptr() not in held:
                sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.step(1)
        return max(sizes)

    (largest,) = run_ranks(1, largest_kept)
    assert largest < 4 * 64 * 128  # The smaller of a layer's two stacks.


def test_each_weight_is_quantized_before_the_next_one_is_read(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, **WIDE)
    events = []
    monkeypatch.setattr(
        loading, "quantize_nf4", lambda weight: events.append(weight.numel()) or nf4.quantize_nf4(weight)
    )

    class Reads(TorchDispatchMode):
        """A dispatch mode sees only its own thread."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and args[0].shape == (32, 64) and not args[0].is_meta:
                events.append("read")
            return func(*args, **kwargs or {})

    def load():
        engine = Case(tmp_path, ROWS, NF4, {"precision": "bf16"}).engine()
        events.clear()
        with Reads():
            loading.load_weights(engine.architecture, tmp_path, engine._accumulator._build.settings)
        return events

    for seen in run_ranks(2, load):
        assert sum(size for size in seen if size != "read") == 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128) // 2
        assert "read" in seen
        assert ("read", "read") not in pairwise(seen)


def test_large_weights_are_quantized_and_dequantized_in_parts(monkeypatch):
    weight = torch.randn(3, 5, 128)
    whole = nf4.dequantize_nf4(nf4.quantize_nf4(weight), torch.float32)
    monkeypatch.setattr(nf4, "_QUANTIZED_AT_ONCE", 7 * 64)
    monkeypatch.setattr(nf4, "_DEQUANTIZED_AT_ONCE", 4 * 64)

    assert torch.equal(nf4.dequantize_nf4(nf4.quantize_nf4(weight), torch.float32), whole)


def test_a_faulty_4_bit_kernel_is_refused_before_the_first_step(tmp_path, monkeypatch):
    dequantize = nf4._dequantize_blocks
    monkeypatch.setattr(
        nf4, "_dequantize_blocks", lambda *arguments: dequantize(*arguments).bfloat16().to(arguments[-1])
    )

    with pytest.raises(JobError, match=r"spec\.model\.quantization: .* not rounded to the nearest NF4 value"):
        Case(save_tiny_model(tmp_path, **WIDE), ROWS, NF4).train()
