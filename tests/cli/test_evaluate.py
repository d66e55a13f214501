"""The job that `finetune evaluate` makes from a run and new rows. test_results.py runs such a job."""

import json
import shutil
from pathlib import Path

import pytest

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.outcome import Outcome
from finetune_api.progress import Progress, StepProgress
from finetune_cli import evaluate as command
from finetune_client import Client, Job, client
from finetune_client.own_graders import remember_graders
from finetune_trainer.data.sources.parent import Parent
from finetune_trainer.preparation.code import hash_of_code
from support.commands import finetune
from support.data import jsonl
from support.fake_cluster import FakeCluster
from support.hub import hub  # noqa: F401
from support.records import FACTS, job_spec, run_record, write_run

TICKETS = {"prompt": "text", "completion": "category"}
FUNCTION = {"graders": [{"function": "rewards:short"}], "code": {"uri": "configmap://graders/rewards.py"}}
METRICS = {"evalLoss": 0.5, "evalScore": 0.75}
PROGRESS = Progress(progress=StepProgress(step=0, total_steps=0, eval_loss=0.5, eval_metrics={"evalScore": 0.75}))
ROWS = {
    "tickets.csv": "text,category\nWhere is my card?,card_arrival\n",
    "questions.jsonl": jsonl([{"question": "1 + 1?", "answer": "2"}]),
    "pairs.jsonl": jsonl([{"prompt": "1 + 1?", "chosen": "2", "rejected": "3"}]),
    "text.jsonl": jsonl([{"text": "It was a dark night."}]),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, hub):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    for name, content in ROWS.items():
        (tmp_path / name).write_text(content)
    return tmp_path


@pytest.fixture
def result(folder):
    """Writes a finished run whose model folders hold only their configs."""

    def write(name="run", dataset=None, record=None, **sections):
        dataset = ({} if "mix" in (dataset or {}) else {"uri": "old.jsonl"}) | {"evalFraction": 0.1} | (dataset or {})
        output = write_run(folder / name, run_record(job_spec(dataset=dataset, **sections), **record or {}), [])
        adapter = {"peft_type": "LORA", "base_model_name_or_path": "owner/base", "r": 4}
        files = {"model/adapter_config.json": adapter, "merged/config.json": {}}
        for path, content in (files if "lora" in sections else {"model/config.json": {}}).items():
            (output / path).parent.mkdir()
            (output / path).write_text(json.dumps(content))
        return output

    return write


@pytest.fixture
def evaluated(monkeypatch):
    """Runs the command up to the start of its job, and gives that job's spec."""

    def evaluated(source, data, *options):
        specs = []

        def run_locally(manifest, *_, **__):
            specs.append(manifest.spec)
            return manifest.spec, Outcome(result="exported", progress=PROGRESS)

        monkeypatch.setattr(command, "run_locally", run_locally)
        code, printed, error = finetune("evaluate", source, "--data", data, "--to", "new", "-o", "json", *options)
        assert code == 0, error
        assert json.loads(printed) == METRICS
        return specs[0]

    return evaluated


def refusal(source, data, *options):
    code, printed, error = finetune("evaluate", source, "--data", data, "--to", "new", *options)
    assert (code, printed) == (2, "")
    return error


def test_the_job_has_the_runs_way_of_reading_and_grading_but_not_its_choice_of_rows(result, evaluated, folder):
    kept = {"columns": TICKETS, "system": "Classify.", "ignore": ["reasoning"]}
    model = {"chatTemplate": "{{ messages }}", "maxImagePixels": 900, "quantization": "nf4"}
    grading = {"graders": [{"builtin": "contains"}], "generation": {"maxNewTokens": 9}}
    result(
        dataset=kept | {"maxRows": 5, "split": "train", "subset": "en"},
        model={"uri": "hf://owner/base", "revision": "v2"} | model,
        lora={"rank": 4},
        training={"maxLength": 64, "epochs": 3},
        output={"uri": "run", "select": "best", "merged": True},
        **grading,
    )

    assert evaluated("run", "tickets.csv") == job_spec(
        model={"uri": str(folder / "run")} | model,
        dataset={"uri": str(folder / "tickets.csv")} | kept,
        output={"uri": str(folder / "new")},
        lora={},
        training={"maxSteps": 0},
        **grading,
    )
    merged = evaluated("run/merged", "tickets.csv")
    assert (merged.lora, merged.model.quantization, merged.dataset.system) == (None, None, "Classify.")
    without_graders = evaluated("run/model", "tickets.csv", "--set", "graders=null")
    assert (without_graders.graders, without_graders.generation) == (None, None)


def test_the_job_covers_the_runs_tokens_and_does_not_need_the_address_of_its_template(result, evaluated):
    result(model={"uri": "hf://owner/base", "chatTemplate": "pvc://gone/t.jinja"}, dataset={"trainOn": "last"})
    spec = evaluated("run", "questions.jsonl", "--set", "dataset.split=train[:1]")

    assert (spec.model.chat_template, spec.dataset.train_on, spec.dataset.split) == (None, "last", "train[:1]")


def test_a_model_without_a_run_gets_exact_match(result, evaluated, folder):
    shutil.copytree(result(lora={}) / "model", folder / "adapter")

    for source, is_adapter in (("adapter", True), ("hf://owner/base", False)):
        spec = evaluated(source, "questions.jsonl")
        assert ([grader.name for grader in spec.graders], spec.lora is not None) == (["exact-match"], is_adapter)


def test_a_runs_settings_are_never_lost_in_silence(result, evaluated):
    (result(dataset={"system": "Add."}) / "run.json").write_text("{")

    assert "run.json that this version cannot read" in refusal("run", "questions.jsonl")
    assert evaluated("run/model", "questions.jsonl").dataset.system is None
    assert "No run.json comes" in finetune("evaluate", "run/model", "--data", "questions.jsonl", "--to", "new").err


def test_rows_without_the_runs_columns_are_detected_or_refused(result, evaluated):
    result(dataset={"columns": TICKETS})

    assert evaluated("run", "questions.jsonl").dataset.columns is None
    error = refusal("run", "text.jsonl")
    assert "--data: text.jsonl: it has no column category" in error
    assert "--set 'dataset.columns=" in error


def test_a_dpo_result_is_judged_on_pairs_without_a_reference_and_on_its_first_stages_rows(result, evaluated):
    parent = Parent(uri=str(result("first", dataset={"columns": TICKETS}) / "model"), name="first")
    result(training={"objective": "dpo", "preference": {"beta": 0.3}}, record={"parent": parent})

    on_pairs = evaluated("run", "pairs.jsonl").training
    assert (on_pairs.objective, on_pairs.preference) == ("simpo", None)
    assert evaluated("run", "questions.jsonl").training.objective == "causal-lm"
    on_tickets = evaluated("run", "tickets.csv")
    assert (on_tickets.training.objective, on_tickets.dataset.columns.to_wire()) == ("causal-lm", TICKETS)


def test_rows_take_the_system_prompt_of_the_source_in_a_mix_that_has_their_columns(result, evaluated):
    mix = [{"uri": "a", "system": "Add."}, {"uri": "b", "columns": TICKETS, "system": "Classify."}]
    result(dataset={"mix": mix})
    result("unclear", dataset={"mix": [*mix, {"uri": "c", "system": "Chat."}]})

    assert evaluated("run", "tickets.csv").dataset.system == "Classify."
    assert evaluated("run", "questions.jsonl").dataset.system == "Add."
    assert "different system prompts" in refusal("unclear", "questions.jsonl")
    assert evaluated("unclear", "questions.jsonl", "--set", "dataset.system=null").dataset.system is None


@pytest.mark.parametrize("objective", ["causal-lm", "masked-lm"])
def test_a_run_on_plain_text_is_judged_by_its_loss_in_the_same_windows(result, evaluated, objective):
    facts = FACTS.model_copy(update={"data": FACTS.data.model_copy(update={"format": "text"})})
    result(training={"objective": objective, "maxLength": 64}, record={"facts": facts})

    spec = evaluated("run", "text.jsonl")
    assert (spec.graders, spec.training.objective, spec.training.max_length) == (None, objective, 64)


def test_a_folder_is_evaluated_on_its_held_out_split(evaluated, folder):
    (folder / "splits").mkdir()
    for name in ("train", "test"):
        shutil.copy("questions.jsonl", f"splits/{name}.jsonl")

    assert evaluated("hf://owner/base", "splits").dataset.split == "test"
    assert evaluated("hf://owner/base", "splits", "--set", "dataset.split=train").dataset.split == "train"


def test_a_runs_grader_functions_need_consent(result, evaluated):
    result(**FUNCTION)

    for options in ((), ("--set", "code.uri=mine.py"), ("--set", "graders=[{function: 'rewards:other'}]")):
        assert "--trust-remote-code" in refusal("run", "questions.jsonl", *options)
    allowed = evaluated("run", "questions.jsonl", "--trust-remote-code")
    assert (allowed.code.uri, allowed.model.trust_remote_code) == (FUNCTION["code"]["uri"], False)
    assert evaluated("run", "questions.jsonl", "--set", "graders=[{builtin: exact-match}]").code is None


def test_graders_that_the_user_has_run_here_need_no_consent_and_are_run_as_they_were(result, evaluated, folder):
    code = folder / "rewards.py"
    code.write_text("# The user's own.")
    sections = FUNCTION | {"code": {"uri": str(code)}}
    remember_graders(Assignment(name="run", spec=job_spec(training={"maxSteps": 0}, **sections)))
    record = {"code_hash": hash_of_code({"rewards.py": code.read_bytes()})}
    code.write_text("# Changed since.")
    result(record=record, **sections)
    result("other-code", record={"code_hash": hash_of_code({"rewards.py": code.read_bytes()})}, **sections)
    result("other-function", record=record, **sections | {"graders": [{"function": "os:system"}]})

    assert Path(evaluated("run", "questions.jsonl").code.uri, "rewards.py").read_text() == "# The user's own."
    assert "--trust-remote-code" in refusal("other-code", "questions.jsonl")
    assert "--trust-remote-code" in refusal("other-function", "questions.jsonl")


def test_a_models_own_code_needs_consent(result, evaluated):
    facts = FACTS.model_copy(update={"model": FACTS.model.model_copy(update={"remote_code": True})})
    result(model={"uri": "hf://owner/base", "trustRemoteCode": True}, record={"facts": facts})

    assert "--trust-remote-code" in refusal("run", "questions.jsonl")
    assert evaluated("run", "questions.jsonl", "--trust-remote-code").model.trust_remote_code


def test_an_evaluation_and_an_unused_output_have_no_model(folder):
    (folder / "unused/.work").mkdir(parents=True)
    assert "ModelNotFound: OUTPUT: " in refusal("unused", "tickets.csv")

    write_run(folder / "old", run_record(job_spec(training={"maxSteps": 0}), total_steps=0, export={}), [])

    assert f"OUTPUT: {folder}/old holds only an evaluation" in refusal("old", "questions.jsonl")
    assert "holds only an evaluation" in finetune("export", "old", "--to", "model").err


@pytest.fixture
def cluster(folder, monkeypatch):
    """Its job `tuned` has succeeded, and each job that is watched succeeds at once."""
    cluster = FakeCluster(folder)
    monkeypatch.setattr(client, "ClusterClient", lambda *_: cluster)
    spec = job_spec(
        dataset={"uri": "pvc://work/old.csv", "columns": TICKETS, "evalFraction": 0.1},
        output={"uri": "pvc://work/run"},
        lora={},
        **FUNCTION,
        resources={"gpus": 16, "nodes": 2, "gpuModels": ["H100"]},
        pod={"env": [{"name": "HF_HOME", "value": "/tmp/hub"}], "nodeSelector": {"team": "risk"}},
    )
    labels = {"kueue.x-k8s.io/queue-name": "batch", "finetune.dev/sweep": "rates"}
    cluster.apply_job({"metadata": {"name": "tuned", "labels": labels}, "spec": spec.to_wire()})
    cluster.set_status("tuned", "Succeeded")

    def succeed(_, job, __):
        cluster.set_status(job.name, "Succeeded", PROGRESS)
        return Job(cluster.get_job(job.name))

    monkeypatch.setattr(command, "follow_to_success", succeed)
    return cluster


def test_in_a_cluster_the_evaluation_is_a_job_with_its_parents_pod_queue_and_kind_of_gpu(cluster):
    addresses = "job://tuned", "--data", "pvc://data/tickets.csv", "--to", "pvc://work/new", "--mount", "data=."
    code, printed, error = finetune("evaluate", *addresses, "-o", "json")

    assert (code, json.loads(printed or "null")) == (0, METRICS), error
    parent, job = map(Job, cluster.list_jobs())
    assert (job.spec.model.uri, job.spec.output.uri, job.spec.pod) == ("job://tuned", "pvc://work/new", parent.spec.pod)
    assert job.spec.resources.to_wire() == {"gpus": "auto", "vendor": "any", "gpuModels": ["H100"]}
    assert (job.spec.lora is not None, job.spec.dataset.columns.to_wire()) == (True, TICKETS)
    assert (job.spec.graders, job.spec.code) == (parent.spec.graders, parent.spec.code)
    assert job.body["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "batch"}
    assert "only evaluates, so it has no model" in refusal(job.name, "pvc://data/tickets.csv")


def test_the_client_makes_the_commands_job_and_never_evaluates_on_this_machine(cluster, monkeypatch):
    addresses = "job://tuned", "--data", "pvc://data/tickets.csv", "--to", "pvc://work/new", "--mount", "data=."
    assert finetune("evaluate", *addresses, "--set", "training.seed=7").code == 0
    _, by_command = map(Job, cluster.list_jobs())
    cluster.delete_job(by_command.name, by_command.uid)
    monkeypatch.setattr(Client, "wait", lambda self, name, _: command.follow_to_success(None, self.get(name), None))

    evaluate = Client(mounts={"data": ".", "work": "."}).evaluate
    job = evaluate("tuned", {"training.seed": 7}, data="pvc://data/tickets.csv", to="pvc://work/new")

    assert (job.name, job.spec, job.metrics) == (by_command.name, by_command.spec, METRICS)
    assert job.body["metadata"]["annotations"] == {"finetune.dev/submitter": "ann"}
    with pytest.raises(JobError, match="csv is on this machine, and the client evaluates in the cluster"):
        evaluate("tuned", data="tickets.csv", to="new")


def test_addresses_in_a_cluster_and_on_this_machine_do_not_mix(cluster):
    assert "tickets.csv is on this machine" in refusal("tuned", "tickets.csv")
    assert list(cluster.jobs) == ["tuned"]


@pytest.mark.parametrize(
    "sections",
    [
        {"training": {"objective": "grpo"}},
        {"training": {"objective": "distillation", "distillation": {"onPolicy": True}}, "teacher": {"uri": "hf://a/b"}},
    ],
)
def test_a_run_that_sampled_is_graded_on_prompts_or_gets_the_loss_of_the_expected_answers(result, evaluated, sections):
    columns = {"prompt": "text", "answer": "category"}
    result(dataset={"columns": columns}, graders=[{"builtin": "contains"}], **sections)

    graded, plain = (evaluated("run", "tickets.csv", *options) for options in ([], ["--set", "graders=null"]))

    assert (graded.training.objective, graded.dataset.columns.to_wire()) == ("grpo", columns)
    assert (plain.training.objective, plain.dataset.columns.to_wire(), plain.graders) == ("causal-lm", TICKETS, None)
