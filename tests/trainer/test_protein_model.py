"""A real ESM is fine-tuned on two ranks, although its list of blocks names a class that it lacks."""

import json
import random

import pytest
from transformers import AutoModelForMaskedLM

from support.runs import TinyJob

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"


@pytest.mark.slow
def test_esm_learns_an_invented_protein_family(tmp_path):
    draw = random.Random(0)
    ancestor = draw.choices(RESIDUES, k=40)
    family = ([draw.choice(RESIDUES) if draw.random() < 0.05 else residue for residue in ancestor] for _ in range(96))
    rows = [{"text": "".join(member[: draw.randint(25, 40)])} for member in family]
    (tmp_path / "proteins.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = {
        "model": {"uri": "hf://facebook/esm2_t6_8M_UR50D"},
        "dataset": {"uri": "proteins.jsonl", "evalFraction": 0.17},
        "output": {"uri": "out"},
        "training": {"objective": "masked-lm", "batchSize": 8, "learningRate": 5e-4},
        "resources": {"gpus": 0},
    }
    manifest = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": "esm"}, "spec": spec}
    (tmp_path / "job.yaml").write_text(json.dumps(manifest))

    TinyJob(tmp_path / "job.yaml").run("--processes", "2")

    record = json.loads((tmp_path / "out" / "run.json").read_text())
    last = json.loads((tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["evalLoss"] < 0.9 * record["evalLossBefore"]
    model, report = AutoModelForMaskedLM.from_pretrained(tmp_path / "out" / "model", output_loading_info=True)
    assert not report["missing_keys"]
    assert model.lm_head.decoder.weight is model.esm.embeddings.word_embeddings.weight
