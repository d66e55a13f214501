"""Plans for models with recurrent layers. test_memory_estimate.py compares their memory with torch's tracking."""

import pytest

from finetune_api.facts import LinearAttentionFacts, MambaFacts
from finetune_operator.placement import plan_job
from finetune_operator.placement.activations import sublayer_memory
from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.batches import Batch
from finetune_operator.placement.rates import Rates
from finetune_operator.placement.scans import Scan, mamba_scan
from finetune_operator.placement.timing import step_time
from finetune_operator.placement.workload import TrainingLayout, Workload
from support.placement import LLAMA_8B, fleet_of, gpu_nodes, job_spec, with_data

MAMBA_2 = MambaFacts(layers=28, width=8192, projection_width=18_560, heads=128, groups=8)
MAMBA_1 = MambaFacts(layers=28, width=8192, projection_width=16_384)
LINEAR = LinearAttentionFacts(layers=28, key_heads=16, value_heads=32, key_size=128, value_size=128)


def hybrid(**layers):
    sublayers = LLAMA_8B.sublayers.model_copy(update={"attention_layers": 4, **layers})
    return LLAMA_8B.model_copy(update={"sublayers": sublayers, "context_length": 2**20})


def plan(model, longest, **fields):
    return plan_job(job_spec(lora={}, **fields), with_data(model, longest), fleet_of(gpu_nodes("H100", 2)))


@pytest.mark.parametrize("model", [hybrid(mamba=MAMBA_2), hybrid(linear_attention=LINEAR)], ids=["Mamba-2", "linear"])
def test_context_parallelism_makes_a_long_example_fit(model):
    planned = plan(model, 524_288)

    assert planned.context_parallel in (8, 16)
    assert not any(reason.startswith("warning") for reason in planned.reasons)


def test_the_first_mamba_is_counted_whole_on_every_rank():
    workload = Workload(hybrid(mamba=MAMBA_1), 16, 2, 4096)
    two, eight = (sublayer_memory(workload, degree)[1] for degree in (2, 8))

    assert eight.transient == 4 * two.transient


@pytest.mark.parametrize(
    ("degree", "expected"),
    [(8, Scan(28, 128, 10_240, 8192)), (3, Scan(28, 144, 11_520, 9216)), (32, Scan(28, 128, 16_384, 8192))],
    ids=["even", "padded heads", "copied groups"],
)
def test_padding_and_copies_are_counted_also_from_the_facts_of_earlier_releases(degree, expected):
    earlier = MambaFacts.model_validate({"layers": 28, "width": 8192, "projectionWidth": 18_560})

    assert mamba_scan(MAMBA_2, degree) == mamba_scan(earlier, degree) == expected


def test_linear_attentions_time_does_not_grow_with_the_square_of_the_length():
    allocation = Allocation(nodes=1, per_node=8, budget=0)
    rates = Rates(5e14, 2e12, launch_seconds=0, link_bytes=3e11, network="rdma", grouped_matmul=True)

    def seconds_per_token(model, length):
        layout, batch = TrainingLayout(8, 8, length // 8, True), Batch(1, length, length, length, 1)
        return step_time(Workload(model, 16, 2, length), layout, allocation, batch, rates).seconds / length

    def slowdown(model):
        return seconds_per_token(model, 524_288) / seconds_per_token(model, 131_072)

    assert slowdown(hybrid(linear_attention=LINEAR, attention_layers=0)) == pytest.approx(1, abs=0.05)
    assert slowdown(hybrid(attention_layers=32)) > 2
