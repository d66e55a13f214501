"""A quantized base gives the loss and the gradients of bitsandbytes with PEFT, and LoRA on experts those of PEFT."""

from itertools import pairwise

import pytest
import torch
from bitsandbytes.nn import Int8Params, Linear8bitLt
from torch.utils._python_dispatch import TorchDispatchMode

from finetune_api.errors import JobError
from finetune_trainer.kernels import int8, nf4
from finetune_trainer.kernels.int8 import Int8Data
from finetune_trainer.kernels.nf4 import Nf4Data
from finetune_trainer.kernels.quantized_formats import FORMATS
from finetune_trainer.kernels.quantized_weight import QuantizedWeight
from finetune_trainer.model import loading
from support.engines import Case, use_gpu_fusions
from support.half_precision import HalfPrecisionCase
from support.models import save_tiny_model, tiny_model
from support.pairs import random_pairs, stock_preference
from support.quantized import WIDE, load_in_int8, load_in_nf4, load_model, load_quantized, with_peft
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([2, 45, 5, 31, 18])
LORA = {"rank": 4, "alpha": 8}
NF4 = {"model": {"quantization": "nf4"}, "lora": LORA}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
BOTH_FORMATS = pytest.mark.parametrize("quantization", ["nf4", "int8"])


def spec_in(quantization, **lora):
    return {"model": {"quantization": quantization}, "lora": LORA | lora}


@pytest.mark.parametrize(
    ("quantization", "ranks", "plan"),
    [
        ("nf4", 1, {}),
        ("nf4", 2, {"shardSize": 1}),
        ("nf4", 3, {"activationCheckpointing": True}),
        ("nf4", 2, {"contextParallel": 2}),
        ("int8", 1, {}),
        ("int8", 2, {"contextParallel": 2}),
    ],
    ids=str,
)
def test_a_quantized_base_matches_bitsandbytes_also_after_an_evaluation(
    tmp_path, monkeypatch, quantization, ranks, plan
):
    use_gpu_fusions(monkeypatch)
    widths = WIDE if quantization == "nf4" else {}  # int8 needs no whole blocks.
    stock, adapters = with_peft(load_quantized(save_tiny_model(tmp_path, **widths), quantization), "all-linear")
    record = Case(tmp_path, ROWS, spec_in(quantization), plan, eval_rows=ROWS, adapters=adapters).train(ranks)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    assert "lora" in record.runtime.fused_layers
    assert not record.runtime.notes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_int8_has_exactly_the_codes_scales_and_values_of_bitsandbytes(monkeypatch, dtype):
    monkeypatch.setattr(int8, "_VALUES_AT_ONCE", 7 * 200)
    weight = (torch.randn(96, 200) * torch.logspace(-9, 3, 96)[:, None]).to(dtype)  # The first rows are 0 in fp16.
    layer = Linear8bitLt(200, 96, bias=False, has_fp16_weights=False)
    layer.weight = Int8Params(weight.clone(), requires_grad=False).to("cpu")

    quantized = Int8Data.quantize(weight.view(4, 24, 200))

    assert torch.equal(quantized.codes.view_as(weight), layer.weight.data)
    assert torch.equal(quantized.scales.view(torch.float32).flatten(), layer.weight.SCB)
    # The layer's backward pass multiplies by its dequantized weight.
    x = torch.ones(96, 200, dtype=dtype, requires_grad=True)
    layer(x).backward(torch.eye(96, dtype=dtype))
    assert torch.equal(quantized.dequantize(dtype).view_as(weight), x.grad)


@pytest.mark.parametrize(("ranks", "plan"), [(1, {}), (2, {"contextParallel": 2})], ids=["one", "cp2"])
def test_int8_in_bf16_matches_stock_on_the_dequantized_weights(tmp_path, ranks, plan):
    base, rounded = tmp_path / "base", tmp_path / "rounded"
    load_model(save_tiny_model(base), torch.bfloat16).save_pretrained(base)
    load_in_int8(base).save_pretrained(rounded)

    _, too_far = HalfPrecisionCase(base, True, plan, steps=6, quantization="int8", stock_folder=rounded).compare(ranks)

    assert too_far == {}


@BOTH_FORMATS
def test_gpt_2_is_quantized_along_its_inputs_as_in_bitsandbytes(tmp_path, quantization):
    save_tiny_model(tmp_path, "gpt2", n_embd=64, n_head=4)
    stock, adapters = with_peft(load_quantized(tmp_path, quantization), "all-linear")
    record = Case(tmp_path, ROWS, spec_in(quantization), adapters=adapters).train(2)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))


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
    ("family", "quantization", "ranks", "plan"),
    [
        ("mixtral", None, 2, {"contextParallel": 2}),
        ("gpt_oss", "nf4", 3, {"activationCheckpointing": True}),
        ("mixtral", "int8", 3, {"activationCheckpointing": True}),
        ("llama4_text", "nf4", 1, {}),
        ("gpt_oss", "int8", 1, {}),
    ],
)
def test_adapters_on_experts_match_pefts_target_parameters(tmp_path, family, quantization, ranks, plan):
    """With three ranks, the last holds none of the four experts."""
    save_tiny_model(tmp_path, family, **WIDE)
    stock = load_quantized(tmp_path, quantization) if quantization else tiny_model(family, **WIDE)
    stock, adapters = with_peft(stock, ATTENTION, STACKS)
    spec = spec_in(quantization, experts=True, targetModules=ATTENTION)
    record = Case(tmp_path, ROWS, spec, plan, adapters=adapters).train(ranks)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    assert not any("experts" in note for note in record.runtime.notes)


def test_a_mixture_is_quantized_but_for_its_routers_and_is_told_of_lora_on_experts(tmp_path):
    stock = load_quantized(save_tiny_model(tmp_path, "mixtral", **WIDE), "nf4")
    stock, adapters = with_peft(stock, ATTENTION)
    record = Case(tmp_path, ROWS, NF4, adapters=adapters).train(2)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    assert any("Set lora.experts to true" in note for note in record.runtime.notes)


@pytest.mark.parametrize("quantization", [None, "nf4", "int8"])
def test_the_backward_pass_keeps_no_copy_of_a_weight(tmp_path, quantization):
    save_tiny_model(tmp_path, "mixtral", **WIDE)
    spec = spec_in(quantization, experts=True)

    def largest_kept():
        trainer = Case(tmp_path, random_rows([5]), spec, {"precision": "bf16"}).trainer()
        held = {weight.untyped_storage().data_ptr() for weight in trainer.engine.model.parameters()}
        sizes = []

        def note(tensor):
            if not isinstance(tensor, QuantizedWeight) and tensor.untyped_storage().data_ptr() not in held:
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
    quantize = Nf4Data.quantize
    monkeypatch.setattr(Nf4Data, "quantize", lambda weight: events.append(weight.numel()) or quantize(weight))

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
    whole = Nf4Data.quantize(weight).dequantize(torch.float32)
    monkeypatch.setattr(nf4, "_QUANTIZED_AT_ONCE", 7 * 64)
    monkeypatch.setattr(nf4, "_DEQUANTIZED_AT_ONCE", 4 * 64)

    assert torch.equal(Nf4Data.quantize(weight).dequantize(torch.float32), whole)


@BOTH_FORMATS
def test_a_faulty_kernel_is_refused_before_the_first_step(tmp_path, monkeypatch, quantization):
    data_class = FORMATS[quantization]
    dequantize = data_class.dequantize
    monkeypatch.setattr(data_class, "dequantize", lambda data, dtype: dequantize(data, torch.bfloat16).to(dtype))

    with pytest.raises(JobError, match=rf"spec\.model\.quantization: .* the nearest {quantization.upper()} value"):
        Case(save_tiny_model(tmp_path, **WIDE), ROWS, spec_in(quantization)).train()
