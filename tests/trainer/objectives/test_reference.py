"""DPO's reference is the model before step 1, whatever happens to the run."""

import json
import shutil

import numpy as np
import pytest

from support.architectures import load_stock
from support.commands import finetune
from support.data import jsonl
from support.exports import load_adapter, token_job
from support.models import save_tiny_model
from support.pairs import as_row, random_pairs, stock_preference
from support.runs import kill_at

pytestmark = pytest.mark.slow

PAIRS = random_pairs([(12, 5, 9), (1, 1, 20), (14, 25, 2), (20, 3, 3), (9, 12, 16), (10, 2, 6)])
SCORING = "scoring"


def dpo_job(folder, name, **sections):
    (folder / "pairs.jsonl").write_text(jsonl(map(as_row, PAIRS)))
    # These have the same answers after other prompts, so what they teach shows on the held-out pairs.
    trained = [row | {"prompt_ids": [7, *row["prompt_ids"]]} for row in map(as_row, PAIRS)]
    (folder / "trained.jsonl").write_text(jsonl(trained))
    return token_job(folder, name).variant(
        name,
        dataset={"uri": "trained.jsonl", "evalUri": "pairs.jsonl"},
        training={"objective": "dpo", "maxSteps": 5, "learningRate": 1e-3},
        checkpoint={"everySteps": 1},
        **sections,
    )


def scorings(job, ranks=1, **options):
    """Trains, and returns the progress and how many batches were scored."""
    phases = []
    _, report, count = job.train(
        ranks, before=lambda phase, *_: phases.append(phase), after=lambda: max(0, phases.count(SCORING) - 1), **options
    )
    return report, count


def test_a_run_that_is_interrupted_and_killed_ends_on_the_same_curve(tmp_path):
    save_tiny_model(tmp_path / "base")
    whole, broken = dpo_job(tmp_path, "whole"), dpo_job(tmp_path, "broken")
    report, batches = scorings(whole)
    assert batches == 6
    assert (report.progress.eval_reward_accuracy_before, report.progress.eval_reward_accuracy) == (0, 1)
    for text in ((whole.output / "model/README.md").read_text(), finetune("report", whole.output).out):
        assert "the higher reward in 100.0% of held-out pairs" in text
        assert "Held-out reward margin" in text

    seen = []

    def interrupt_after_two_batches(phase, step, channel):
        seen.append(phase)
        if len(seen) == 3:
            channel.request_stop()

    result, report, _ = broken.train(before=interrupt_after_two_batches)
    assert (result, report.progress.reference_percent) == ("interrupted", 33)
    assert report.progress.scoring.to_wire() == {"description": "the pairs with the reference model", "percent": 33}
    first_sums = np.load(broken.output / "reference.npz")["train"]
    with pytest.raises(Exception, match="Killed"):
        broken.train(2, before=kill_at(4))
    is_known = ~np.isnan(first_sums)
    assert (np.load(broken.output / "reference.npz")["train"][is_known] == first_sums[is_known]).all()

    damaged = dpo_job(tmp_path, "damaged")
    shutil.copytree(broken.output, damaged.output)
    (damaged.output / "reference.npz").write_bytes((broken.output / "reference.npz").read_bytes()[:-99])
    for job, ranks, expected in ((broken, 2, 0), (damaged, 1, 6)):
        report, batches = scorings(job, ranks, plan={"context_parallel": ranks})
        assert (batches, report.resumed_from_step >= 2) == (expected, True)
        assert job.curve()[1:] == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in whole.curve()[1:]]


@pytest.mark.parametrize("sections", [{"lora": {}}, {}], ids=["trained further", "merged"])
def test_the_reference_of_a_job_that_starts_from_an_adapter_includes_it(tmp_path, sections):
    save_tiny_model(tmp_path / "base")
    first = token_job(tmp_path, "first", lora={})
    first.train()
    job = dpo_job(tmp_path, "second", model={"uri": str(first.output)}, **sections)
    job.train()

    reference = load_adapter(load_stock(job.base), first.output / "model")
    tuned = load_adapter(load_stock(job.base), job.output / "model") if sections else load_stock(job.output / "model")
    loss, metrics = stock_preference(tuned.eval(), reference.eval(), PAIRS, "dpo")
    last = job.metrics()[-1]
    assert (last["evalLoss"], last["evalRewardMargin"]) == pytest.approx(
        (loss.item(), metrics["rewardMargin"]), rel=1e-3
    )
    assert json.loads((job.output / "run.json").read_text())["spec"]["training"]["preference"]["beta"] == 0.1


def test_a_reference_is_not_reused_once_the_base_is_quantized(tmp_path):
    save_tiny_model(tmp_path / "base", hidden_size=64, intermediate_size=128, num_attention_heads=4)
    job = dpo_job(tmp_path, "job", lora={})
    with pytest.raises(Exception, match="Killed"):
        job.train(before=kill_at(1))
    job = job.variant("job", model={"quantization": "nf4"})
    with pytest.raises(Exception, match="Killed"):
        job.train(before=kill_at(2))

    assert job.metrics()[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)
