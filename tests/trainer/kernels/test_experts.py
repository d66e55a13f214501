"""The experts' forward pass, its check and its timing, on torch's matmuls. tests/cuda has Triton's."""

import time

import pytest
import torch

from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.base.mesh import Axis, new_host_axis
from finetune_trainer.kernels.experts import fusion as experts_fusion
from finetune_trainer.kernels.experts import grouped
from finetune_trainer.kernels.experts.fusion import FusedExpertActivation
from finetune_trainer.kernels.experts.grouped import TorchMatmuls
from finetune_trainer.kernels.layers.fusion import fuse
from support.engines import use_gpu_fusions
from support.experts import EXPERTS, HIDDEN, KINDS, METHODS, TOP_K, WIDTH, Layer, too_far_in_half_precision
from support.ranks import run_ranks
from support.stock import assert_matches_stock

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    use_gpu_fusions(monkeypatch)


def check(fusion, layer, dtype):
    ((experts,),) = fusion.layers_by_variant(layer.own().modules())
    fusion.check(experts, CPU, dtype)


def with_matmuls(matmuls):
    class Candidate(FusedExpertActivation):
        name = "candidate"
        rivals = (FusedExpertActivation(),)

    Candidate.matmuls = matmuls
    return Candidate()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
def test_output_and_gradients_match_stock_with_and_without_the_fused_activation(kind, method):
    layer = Layer(kind, method)

    for fusion in (None, FusedExpertActivation()):
        assert_matches_stock(layer.step(layer.own(fusion)), layer.step(layer.stock()))
        _, in_half = layer.step(layer.own(fusion), dtype=torch.bfloat16)
        assert too_far_in_half_precision(layer, in_half, torch.bfloat16) == {}
    check(FusedExpertActivation(), layer, torch.bfloat16)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_without_tokens_every_weight_gets_a_zero_gradient(kind, method):
    layer = Layer(kind, method, tokens=0)

    _, results = layer.step(layer.own(FusedExpertActivation()))

    assert results["output"].shape == (0, HIDDEN)
    assert not any(own.any() for own in results.values())


def test_no_copy_of_the_tokens_is_saved_for_each_of_their_experts():
    layer, shapes = Layer("gated", "lora"), []

    with torch.autograd.graph.saved_tensors_hooks(lambda own: shapes.append(own.shape) or own, lambda own: own):
        layer.step(layer.own(FusedExpertActivation()))

    assert (layer.tokens, HIDDEN) in shapes
    assert (TOP_K * layer.tokens, HIDDEN) not in shapes


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_output_that_is_finished_in_parts_matches_stock(monkeypatch, kind):
    monkeypatch.setattr(grouped, "_MOST_COPIED_BYTES", 1)
    monkeypatch.setattr(grouped, "_ALIGNED_COLUMNS", 32)
    layer = Layer(kind, "lora")

    assert_matches_stock(layer.step(layer.own()), layer.step(layer.stock()))


@pytest.mark.parametrize("tokens", [1000, 100_000])
def test_the_timed_rows_are_bounded_however_many_tokens_an_expert_group_has(monkeypatch, tokens):
    most_rows, rows = 1000, []
    monkeypatch.setattr(experts_fusion, "_MOST_TIMED_BYTES", most_rows * (HIDDEN + 3 * WIDTH) * 4)

    class Counted(TorchMatmuls):
        def route(self, top_k_index, experts):
            rows.append(top_k_index.numel())
            return super().route(top_k_index, experts)

    experts = Layer("gated", "frozen").own()["experts"]
    experts.config.num_experts_per_tok = TOP_K
    with_matmuls(Counted()).workload(experts, CPU, torch.float32, tokens)()

    assert most_rows / 2 < rows[0] <= most_rows


class LosesOneRow(TorchMatmuls):
    def multiply(self, rows, stack, routing, **options):
        output = super().multiply(rows, stack, routing, **options)
        output[routing.ends[1] - 1] = 0
        return output


class LeavesOutTheAdapter(TorchMatmuls):
    def multiply(self, *arguments, **options):
        return super().multiply(*arguments, **options | {"low_rank": None})


class TakesTheNextExpert(TorchMatmuls):
    def multiply(self, rows, stack, *arguments, **options):
        return super().multiply(rows, stack.roll(1, 0), *arguments, **options)


class SkipsASingleRow(TorchMatmuls):
    def outer(self, left, right, routing):
        counts = routing.ends.diff(prepend=routing.ends.new_zeros(1))
        return super().outer(left, right, routing) * (counts != 1)[:, None, None]


class LeavesIdleExpertsUnwritten(TorchMatmuls):
    def outer(self, *arguments):
        output = super().outer(*arguments)
        return output.masked_fill(output == 0, 1e-6)


@pytest.mark.parametrize(
    "fault", [LosesOneRow, LeavesOutTheAdapter, TakesTheNextExpert, SkipsASingleRow, LeavesIdleExpertsUnwritten]
)
def test_the_check_fails_on_a_fault_in_bf16_at_a_gpus_number_of_tokens(monkeypatch, fault):
    monkeypatch.setattr(experts_fusion, "sample_token_count", lambda _: 1031)
    check(with_matmuls(TorchMatmuls()), Layer("gated", "lora"), torch.bfloat16)

    with pytest.raises(CheckFailed, match=r"is off by|got no token"):
        check(with_matmuls(fault()), Layer("gated", "lora"), torch.bfloat16)


def test_wrong_matmuls_give_way_to_their_rival_with_a_note():
    layer = Layer("gated", "full")
    model = layer.own()

    in_use, (note,) = fuse([with_matmuls(TakesTheNextExpert())], list(model.modules()), CPU, torch.bfloat16, Axis(), 64)

    assert in_use == ["expert-activation"]
    assert note.startswith("Training without the fused candidate: ")
    assert_matches_stock(layer.step(model), layer.step(layer.stock()))


class Delayed(TorchMatmuls):
    def __init__(self, seconds):
        self.seconds = seconds

    def route(self, top_k_index, experts):
        time.sleep(self.seconds if experts == EXPERTS else 0)
        return super().route(top_k_index, experts)


def test_all_ranks_keep_the_matmuls_whose_slowest_rank_is_faster():
    def choose():
        world, chosen = new_host_axis(), []
        for own, rivals in ((0.1 * world.rank, 0.03), (0, 0.05 * world.rank)):
            candidate = with_matmuls(Delayed(own))
            candidate.rivals[0].matmuls = Delayed(rivals)
            modules = list(Layer("gated", "frozen").own().modules())
            chosen += fuse([candidate], modules, CPU, torch.float32, world, 8)[0]
        return chosen

    assert run_ranks(2, choose) == 2 * [["expert-activation", "candidate"]]
