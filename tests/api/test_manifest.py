"""Manifests as people type and save them."""

import json

import pytest
import yaml

from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest

MANIFEST = """\
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata: {name: bot}  # café
spec:
  model: {uri: "hf://acme/tiny"}
  dataset: {uri: data/rows.jsonl, evalUri: /held/out.jsonl}
  output: {uri: "pvc://models/bot"}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(content):
        (tmp_path / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_manifest(tmp_path / "job.yaml")

    return loaded


@pytest.mark.parametrize("written", ["2e-5", "2E-05", "2.0e-5", "0.00002", ".2e-4"])
def test_a_learning_rate_is_a_number_in_any_spelling(load, written):
    manifest = load(f"{MANIFEST}  training: {{learningRate: {written}}}\n")

    assert manifest.spec.training.learning_rate == manifest.document["spec"]["training"]["learningRate"] == 2e-5


def test_a_count_may_have_an_exponent(load):
    assert load(f"{MANIFEST}  training: {{tokensPerStep: 1e6}}\n").spec.training.tokens_per_step == 1_000_000


def test_plain_paths_start_at_the_manifest_and_the_document_stays_as_written(load, tmp_path):
    manifest = load(MANIFEST)

    assert (manifest.spec.dataset.uri, manifest.spec.dataset.eval_uri) == (
        f"{tmp_path}/data/rows.jsonl",
        "/held/out.jsonl",
    )
    assert (manifest.name, manifest.spec.model.uri) == ("bot", "hf://acme/tiny")
    assert manifest.document == yaml.safe_load(MANIFEST)


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST.encode("utf-8-sig"),
        MANIFEST.encode("utf-16"),
        MANIFEST.encode("cp1252"),
        MANIFEST.replace("\n", "\r\n"),
        f"---\nkind: ConfigMap\n---\n{MANIFEST}---\n",
        f"{MANIFEST}  training:\n",
        json.dumps(yaml.safe_load(MANIFEST), indent="\t"),
    ],
    ids=["bom", "utf-16", "windows-1252", "crlf", "among other objects", "empty section", "json"],
)
def test_other_ways_to_save_it_give_the_same_spec(load, content):
    assert load(content).spec == load(MANIFEST).spec


def test_no_break_spaces_in_a_value_are_kept(load):
    dataset = "dataset:\n    uri: a:\xa0b\n    system: |\n      note:\xa0be brief\n      \xa0and kind\n  #"

    assert load(MANIFEST.replace("dataset:", dataset)).spec.dataset.system == "note:\xa0be brief\n\xa0and kind\n"


def test_an_unknown_code_page_passes_in_a_comment_and_is_refused_in_a_value(load):
    assert load(MANIFEST.replace("café", "Спасибо").encode("cp1251")).spec == load(MANIFEST).spec
    with pytest.raises(JobError, match=r"line \d+: .* save the file as UTF-8"):
        load(MANIFEST.replace("café", "").replace("rows", "данные").encode("cp1251"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("training: {learningRte: 1}", "spec.training.learningRte: unknown field; did you mean learningRate?"),
        ("training: {max_steps: 1}", "spec.training.max_steps: unknown field; did you mean maxSteps?"),
        ("trainig: {}", "spec.trainig: unknown field; did you mean training?"),
        ("epochs: 3", "spec.epochs: unknown field; did you mean spec.training.epochs?"),
        ("lora: {r: 8}", "spec.lora.r: unknown field; the fields here are rank, alpha"),
        ("lora: true", "spec.lora: must be a mapping with fields such as rank, alpha"),
        ("lora:", "spec.lora: is empty; write lora: {} for the defaults, or remove the line"),
        ("training: {epochs: 0}", "spec.training.epochs: must be greater than 0, not 0"),
        ("training: {epochs: yes}", "spec.training.epochs: must be a valid number, not True"),
        ("training: {epochs: 1, maxSteps: 1}", "spec.training: set epochs or maxSteps, not both"),
        ("resources: {gpus: many}", "spec.resources.gpus: must be"),
        ("output: {uri: twice}", "line 8: output is given twice"),
        ("training:\n\tepochs: 1", "indent with spaces"),
        ("training:\n    epochs:\xa01", "line 9: a no-break space"),
        ("training:\n\xa0\xa0\xa0\xa0epochs: 1", "line 9: a no-break space"),
        ("lora:\xa0{}\n  training: {}", "line 8: a no-break space"),
    ],
)
def test_a_mistake_names_its_field_and_the_fix(load, line, message):
    with pytest.raises(JobError) as raised:
        load(f"{MANIFEST}  {line}\n")

    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no object"),
        (f"{MANIFEST}---\n{MANIFEST}", "holds 2 FineTuneJob objects"),
        (MANIFEST.replace("v1alpha1", "v1"), "must be finetune.dev/v1alpha1"),
        (MANIFEST.replace("spec:", "specs:"), "did you mean spec"),
        (MANIFEST.replace("dataset:", "datset:"), "did you mean dataset"),
        (b"\x00\x01", "is not YAML"),
    ],
)
def test_a_file_that_is_not_one_job_is_refused(load, content, message):
    with pytest.raises(JobError, match=message):
        load(content)


def test_aliases_that_multiply_are_refused_and_plain_ones_work(load):
    levels = "".join(f"    l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 12))

    with pytest.raises(JobError, match="its aliases expand to more than 4 MiB"):
        load(f"{MANIFEST}  training:\n    l0: &l0 []\n{levels}    seed: *l11\n")
    assert load(f"{MANIFEST}  training: {{seed: &n 7, maxSteps: *n}}\n").spec.training.max_steps == 7


def test_the_paths_of_a_mix_start_at_the_manifest_too(load, tmp_path):
    manifest = load(MANIFEST.replace("uri: data/rows.jsonl", "mix: [{uri: a.csv, repeat: 2}]"))

    assert [source.uri for source in manifest.spec.dataset.mix] == [f"{tmp_path}/a.csv"]


ON_POLICY = {"teacher": {"uri": "b"}, "training": {"objective": "distillation", "distillation": {"onPolicy": True}}}
GRPO = {"training": {"objective": "grpo"}, "graders": [{"builtin": "number"}]}
ONLY_A_PROMPT = {"uri": "a", "columns": {"prompt": "b"}}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"training": {"objective": "grpo"}}, "takes its rewards from graders"),
        ({"training": {"reinforcement": {}}}, "needs the objective grpo"),
        (GRPO | {"training": {"objective": "grpo", "tokensPerStep": 9}}, "set batchSize, which counts prompts"),
        (GRPO | {"training": {"objective": "grpo", "reinforcement": {"groupSize": 1}}}, "equal to 2|at least 2"),
        (GRPO | {"lora": {"dropout": 0.1}}, "remove lora.dropout"),
        (GRPO | {"output": {"uri": "c", "select": "best"}}, "output.select best and"),
        (GRPO | {"dataset": {"uri": "a", "columns": {"prompt": "b", "messages": "c"}}}, "name either"),
        (
            GRPO | {"model": {"uri": "a", "quantization": "nf4"}, "lora": {}, "runtime": {"sampler": "vllm"}},
            "same quantized weights",
        ),
        ({"dataset": ONLY_A_PROMPT}, "prompt and completion go together"),
        ({"dataset": {"mix": [ONLY_A_PROMPT]}}, "prompt and completion go together"),
        ({"runtime": {"sampler": "vllm"}}, "vllm needs the objective grpo"),
        ({"training": {"objective": "distillation"}}, "needs a model to imitate"),
        ({"teacher": {"uri": "b"}}, "teacher has no effect"),
        ({"training": {"distillation": {}}}, "needs the objective distillation"),
        (ON_POLICY | {"lora": {"dropout": 0.1}}, "remove lora.dropout"),
        (ON_POLICY | {"training": ON_POLICY["training"] | {"tokensPerStep": 9}}, "counts prompts"),
        (ON_POLICY | {"graders": [{"builtin": "json"}]}, "graders score the answers to held-out rows"),
        ({"dataset": {"uri": "a", "columns": {"label": "b"}}}, "needs the objective classification"),
        ({"dataset": {"mix": [{"uri": "a", "columns": {"label": "b"}}]}}, "needs the objective classification"),
        ({"training": {"objective": "reward", "preference": {}}}, "preference needs the objective dpo"),
        ({"training": {"objective": "reward", "maxSteps": 0}, "graders": [{"builtin": "json"}]}, "no answers"),
    ],
)
def test_settings_of_the_objectives_are_checked_without_a_cluster(load, spec, message):
    def manifest(sections):
        document = yaml.safe_load(MANIFEST)
        return json.dumps(document | {"spec": document["spec"] | {"dataset": {"uri": "a"}} | sections})

    assert load(manifest(GRPO | {"dataset": ONLY_A_PROMPT})).spec.training.answers_per_prompt == 8
    with pytest.raises(JobError, match=message):
        load(manifest(spec))
