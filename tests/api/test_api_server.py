"""What the API server itself defaults and refuses. The CRD goes into a group of its own, which no operator serves."""

import json
import uuid

import pytest
import yaml

from finetune_api.crd.definition import definition
from finetune_api.labels import SUBMITTER_ANNOTATION as SUBMITTER
from finetune_api.spec.grading import MAX_GRADERS
from finetune_api.spec.job import FineTuneJobSpec
from support.cluster import CHART, Cluster, wait_for

pytestmark = pytest.mark.e2e

GROUP = "schema-test.example.com"
RESOURCE = f"trials.{GROUP}"
URIS = {"model": {"uri": "hf://a/b"}, "dataset": {"uri": "pvc://data/rows"}, "output": {"uri": "pvc://out/job"}}
FIXED = {
    "model": {"revision": "other"},
    "dataset": {"uri": "pvc://data/other"},
    "output": {"uri": "pvc://out/other"},
    "lora": {"rank": 8},
    "training": {"learningRate": 1e-3},
    "graders": [{"builtin": "json"}],
    "code": {"uri": "configmap://graders/other.py"},
    "generation": {"maxNewTokens": 8},
}
FIXED_WHILE_ACTIVE = {
    "resources": {"gpus": 2},
    "runtime": {"attention": "sdpa"},
    "pod": {"env": [{"name": "A", "value": "b"}]},
}
FREE = {"suspend": True, "maxRestarts": 9, "checkpoint": {"keep": 5}, "ttlSecondsAfterFinished": 1}
GRADED = {"training": {"maxSteps": 0}, "graders": [{"builtin": "exact-match"}]}
ON_POLICY = {"teacher": {"uri": "b"}, "training": {"objective": "distillation", "distillation": {"onPolicy": True}}}
GRPO = GRADED | {"training": {"objective": "grpo"}}


@pytest.fixture(scope="module")
def api():
    cluster, crd = Cluster(), definition()
    crd["metadata"]["name"] = RESOURCE
    crd["spec"] |= {"group": GROUP, "names": {"kind": "Trial", "plural": "trials"}}
    cluster.kubectl("apply", "--server-side", "-f", "-", stdin=json.dumps(crd))
    # `kubectl wait` fails, and does not wait, if the CRD has no conditions yet.
    wait_for(lambda: cluster.kubectl("get", "crd", RESOURCE, "-o=jsonpath={.status.conditions[*]}").stdout, "the CRD")
    cluster.kubectl("wait", "--for=condition=Established", f"crd/{RESOURCE}", "--timeout=120s")
    yield cluster
    cluster.kubectl("delete", "crd", RESOURCE, "--wait=false")


def create(api, spec, *flags, **options):
    job = {"apiVersion": f"{GROUP}/v1alpha1", "kind": "Trial", "metadata": {"name": uuid.uuid4().hex}}
    return api.kubectl("create", "-f", "-", "-o", "json", *flags, stdin=json.dumps(job | {"spec": spec}), **options)


def job_in(api, phase, **spec):
    name = json.loads(create(api, URIS | spec).stdout)["metadata"]["name"]
    if phase:
        api.patch(RESOURCE, name, "--subresource=status", changes={"status": {"phase": phase}})
    return name


def refusal(api, name, change):
    patch = json.dumps({"spec": change})
    return api.kubectl("patch", RESOURCE, name, "--type=merge", "--dry-run=server", "-p", patch, check=False).stderr


def test_the_server_fills_in_the_same_defaults_as_the_models(api):
    stored = json.loads(create(api, URIS | {"lora": {}}, "--dry-run=server").stdout)["spec"]

    assert stored == FineTuneJobSpec.model_validate(URIS | {"lora": {}}).to_wire()
    assert not stored["training"].keys() & {"epochs", "maxSteps", "batchSize", "tokensPerStep"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"output": None}, "spec.output: Required"),
        ({"training": {"epoch": 1}}, "unknown field"),
        ({"training": {"epochs": 1, "maxSteps": 1}}, "not both"),
        ({"training": {"batchSize": 1, "tokensPerStep": 1}}, "not both"),
        ({"training": {"objective": "dpo"}, "dataset": {"uri": "a", "trainOn": "all"}}, "trainOn applies only"),
        (ON_POLICY | {"dataset": {"uri": "a", "trainOn": "last"}}, "trainOn applies only"),
        ({"training": {"learningRate": 0}}, "greater than 0"),
        ({"training": {"schedule": "sine"}}, "Unsupported value"),
        ({"dataset": {"uri": "a", "evalFraction": 1}}, "less than 1"),
        ({"dataset": {"uri": "a", "evalFraction": 0.1, "evalUri": "b"}}, "not both"),
        ({"dataset": {"uri": "a", "columns": {"prompt": "q"}}}, "go together"),
        ({"dataset": {"uri": "gs://a/b"}}, "configmap://"),
        ({"dataset": {"uri": "pvc://a/../b"}}, "'..'"),
        ({"dataset": {"maxRows": 1}}, "either uri or mix"),
        ({"dataset": {"uri": "pvc://a/b", "mix": [{"uri": "pvc://a/c"}]}}, "either uri or mix"),
        ({"dataset": {"mix": [{"uri": "gs://a/b"}]}}, "configmap://"),
        ({"dataset": {"mix": [{"uri": "pvc://a/b", "repeat": 0}]}}, "greater than 0"),
        ({"model": {"uri": "configmap://a/b"}}, "hf://"),
        ({"output": {"uri": "hf://a/b"}}, "s3://"),
        ({"model": {"uri": "oci://a.example/b"}}, "oci://registry/repository:tag"),
        ({"output": {"uri": "a", "publish": ["hf://a/b", "oci://me:word@a.example/b:c"]}}, "hf://owner/name"),
        ({"output": {"uri": "a", "publish": ["hf://a/b", "hf://a/b"]}}, "Duplicate value"),
        ({"output": {"uri": "a", "publish": ["oci://a.example/b:c"]}, "training": {"maxSteps": 0}}, "exports no model"),
        ({"resources": {"gpus": "many"}}, "must be auto or an integer"),
        ({"resources": {"gpus": -1}}, "greater than or equal to 0"),
        ({"resources": {"gpus": 3, "nodes": 2}}, "nodes"),
        ({"resources": {"gpus": 0, "vendor": "amd"}}, "vendor"),
        ({"resources": {"gpus": 8, "maxGpus": 4}}, "must be at least gpus"),
        ({"resources": {"gpus": 0, "maxGpus": 4}}, "cannot grow"),
        ({"resources": {"nodes": 1, "maxGpus": 4}}, "remove one of them"),
        ({"resources": {"maxGpus": 4}, "training": {"maxSteps": 0}}, "remove resources.maxGpus"),
        ({"resources": {"gpus": 3}, "runtime": {"contextParallel": 2}}, "multiple"),
        ({"resources": {"gpus": 0}, "runtime": {"attention": "flash_attention_2"}}, "needs a GPU"),
        ({"runtime": {"contextParallel": 0}}, "greater than or equal to 1"),
        ({"pod": {"hostNetwork": True}}, "unknown field"),
        ({"pod": {"securityContext": {"privileged": True}}}, "unknown field"),
        ({"pod": {"volumes": [{"name": "v"}]}}, "exactly one"),
        ({"pod": {"resources": {"limits": {"memory": "8 GB"}}}}, "should match"),
        ({"training": {"maxSteps": -1}}, "greater than or equal to 0"),
        ({"dataset": {"uri": "a", "columns": {}}}, "name either"),
        ({"output": {"uri": "a", "select": "best"}}, "need held-out rows"),
        (GRADED | {"training": {"maxSteps": 1}}, "graders score the answers to held-out rows"),
        (GRADED | {"training": {}, "dataset": {"uri": "a", "evalFraction": 0}}, "graders score the answers"),
        (GRADED | {"training": {"maxSteps": 0, "objective": "masked-lm"}}, "generates no answers"),
        (GRADED | {"graders": [{"weight": 1}]}, "one of builtin, function and model"),
        (GRADED | {"graders": [{"builtin": "json", "function": "a:b"}]}, "one of builtin, function and model"),
        (GRADED | {"graders": [{"builtin": "regex"}]}, "needs a pattern"),
        (GRADED | {"graders": [{"function": "a:b", "pattern": "c"}]}, "needs a pattern"),
        (GRADED | {"graders": [{"function": "rewards.py"}]}, "should match"),
        (GRADED | {"code": {"uri": "gs://a/b"}}, "configmap://"),
        ({"training": {"objective": "grpo"}}, "takes its rewards from graders"),
        ({"training": {"reinforcement": {}}}, "needs the objective grpo"),
        (GRPO | {"training": {"objective": "grpo", "tokensPerStep": 9}}, "set batchSize, which counts prompts"),
        (GRPO | {"lora": {"dropout": 0.1}}, "remove lora.dropout"),
        ({"dataset": {"uri": "a", "columns": {"prompt": "b"}}}, "prompt and completion go together"),
        ({"dataset": {"mix": [{"uri": "a", "columns": {"prompt": "b"}}]}}, "prompt and completion go together"),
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
        ({"generation": {}}, "no effect without graders"),
        ({"training": {"warmupSteps": 0, "warmupRatio": 0.1}}, "set warmupRatio or warmupSteps, not both"),
        ({"training": {"minLearningRateRatio": 1, "schedule": "constant"}}, "no effect with the schedule constant"),
        ({"training": {"adam": {"beta2": 1}}}, "less than 1"),
        ({"training": {"truncate": False}}, "has no effect without maxLength"),
        ({"dataset": {"uri": "a", "trainOn": "first"}}, "Unsupported value"),
        ({"lora": {"targetModules": ["a"], "targetPattern": "b"}}, "set targetModules or targetPattern, not both"),
        ({"lora": {}, "training": {"freeze": ["a"]}}, "with lora the whole base is frozen"),
        (GRPO | {"lora": {"trainModules": ["a"]}, "runtime": {"sampler": "vllm"}}, "with lora.trainModules"),
        ({"model": {"uri": "a", "configOverrides": "b"}}, "must be of type object"),
        ({"model": {"uri": "a", "configOverrides": dict.fromkeys(map(str, range(65)), 1)}}, "at most 64"),
    ],
)
def test_a_contradictory_or_out_of_range_spec_is_refused(api, change, words):
    spec = {key: value for key, value in (URIS | change).items() if value is not None}

    assert words in create(api, spec, "--dry-run=server", check=False).stderr


@pytest.mark.parametrize("phase", [None, "Pending", "Suspended", "Running"])
def test_only_the_edits_that_the_phase_allows_are_accepted(api, phase):
    name = job_in(api, phase)
    idle = phase in (None, "Pending", "Suspended")

    assert refusal(api, name, FREE) == ""
    answer = refusal(api, name, FIXED | FIXED_WHILE_ACTIVE)
    # The addresses in `output` that publish may change, so its other fields have rules of their own.
    fixed = ("output.uri" if section == "output" else section for section in FIXED)
    assert [name for name in fixed if f"spec.{name}: " not in answer or f"{name} cannot change" not in answer] == []
    assert [f"{section} can change only while" not in answer for section in FIXED_WHILE_ACTIVE] == [idle] * 3


def test_lora_cannot_be_removed_and_applying_the_same_values_again_is_no_edit(api):
    same = {"lora": {"alpha": 32.0}, "pod": {"resources": {"limits": {"cpu": 2, "memory": "1Gi"}}}}
    name = job_in(api, "Running", **same)

    assert refusal(api, name, same | FREE) == ""
    assert "lora cannot change" in refusal(api, name, {"lora": None})


@pytest.mark.parametrize(
    "change",
    [
        GRADED | {"output": {"uri": "a", "select": "best"}},
        GRADED | {"training": {}, "dataset": {"uri": "a", "evalUri": "b", "columns": {"answer": "solution"}}},
        GRADED | {"training": {}, "dataset": {"uri": "a", "evalFraction": 0.1}, "generation": {}},
    ],
)
def test_held_out_rows_of_any_kind_allow_graders_and_get_the_models_defaults(api, change):
    stored = json.loads(create(api, URIS | change, "--dry-run=server").stdout)["spec"]

    assert stored == FineTuneJobSpec.model_validate(URIS | change).to_wire()


def test_the_most_graders_are_stored_with_their_weights_and_cannot_change(api):
    graders = [{"builtin": "json"}, {"function": "rewards:short", "weight": 0.5}, {"builtin": "math", "weight": -2}]
    graders += [{"builtin": "regex", "pattern": "a" * 1024, "weight": 1}] * (MAX_GRADERS - len(graders))
    name = job_in(api, "Running", **GRADED | {"graders": graders})
    assert [grader["weight"] for grader in api.get(RESOURCE, name)["spec"]["graders"][:4]] == [1, 0.5, -2, 1]

    as_floats = [grader | {"weight": float(grader.get("weight", 1))} for grader in graders]
    assert refusal(api, name, {"graders": as_floats} | FREE) == ""
    for changed in (None, graders[1:], graders[::-1], [graders[0] | {"weight": 0.5}, *graders[1:]]):
        assert "graders cannot change" in refusal(api, name, {"graders": changed})


def test_grpo_needs_no_held_out_rows_and_its_settings_cannot_change(api):
    spec = GRPO | {"training": {"objective": "grpo", "reinforcement": {"kl": 1}}}
    spec["dataset"] = {"uri": "a", "columns": {"prompt": "question", "answer": "solution"}}
    name = job_in(api, "Running", **spec)

    assert api.get(RESOURCE, name)["spec"] == FineTuneJobSpec.model_validate(URIS | spec).to_wire()
    assert refusal(api, name, {"training": {"reinforcement": {"kl": 1.0}}} | FREE) == ""
    assert "cannot change" in refusal(api, name, {"training": {"reinforcement": {"kl": 0.5}}})


@pytest.mark.parametrize(
    "method", [{"lora": {"targetPattern": r".*\.q_proj", "trainModules": ["norm"]}}, {"training": {"freeze": ["a.*"]}}]
)
def test_the_settings_of_other_tools_recipes_are_stored_as_they_are_given(api, method):
    training = {"epochs": 1.5, "warmupSteps": 10, "minLearningRateRatio": 0.1, "adam": {"beta2": 0.95}}
    spec = URIS | method | {"training": training | method.get("training", {})}
    spec["dataset"] = {"uri": "a", "split": "train[:20%]", "trainOn": "last"}
    stored = json.loads(create(api, spec, "--dry-run=server").stdout)["spec"]
    assert stored == FineTuneJobSpec.model_validate(spec).to_wire()


def test_config_overrides_keep_their_nested_values_and_none_of_them_can_change(api):
    rope = {"rope_type": "yarn", "factor": 4, "mrope_section": [1, 2]}
    overrides = {"text_config": {"rope_parameters": rope}, "rms_norm_eps": 1e-5, "sliding_window": None}
    name = job_in(api, "Running", model={"uri": "a", "configOverrides": overrides})
    assert api.get(RESOURCE, name)["spec"]["model"]["configOverrides"] == overrides
    assert refusal(api, name, {"model": {"configOverrides": {"text_config": {"rope_parameters": rope}}}} | FREE) == ""
    nested = [{"text_config": {"rope_parameters": own}} for own in ({"factor": 8}, {"mrope_section": [2, 1]}, None)]
    for changed in (*nested, {"rms_norm_eps": 1e-6}, {"use_cache": False}, None):
        assert "model cannot change" in refusal(api, name, {"model": {"configOverrides": changed}}), changed


def submitted(api, user, submitter, *flags):
    """Creates a job as `user`, with `submitter` in its annotation. Every user here is an administrator."""
    metadata = {"name": uuid.uuid4().hex} | ({"annotations": {SUBMITTER: submitter}} if submitter else {})
    job = {"apiVersion": f"{GROUP}/v1alpha1", "kind": "Trial", "metadata": metadata, "spec": URIS}
    return as_user(api, user, "create", "-f", "-", "-o", "name", *flags, stdin=json.dumps(job))


def as_user(api, user, *arguments, **options):
    return api.kubectl(f"--as={user}", "--as-group=system:masters", *arguments, check=False, **options)


@pytest.fixture(scope="module")
def policy(api):
    """The chart's admission policy, pointed at this file's group."""
    options = "--show-only=templates/submitter-policy.yaml", "--kube-version=1.34.0"
    text = api.run("helm", "template", "trial", CHART, *options, "--set=submitter.restorers={backup}").stdout
    text = text.replace("[finetune.dev]", f"[{GROUP}]").replace("[finetunejobs]", "[trials]")
    with api.objects(*yaml.safe_load_all(text)):
        wait_for(lambda: submitted(api, "bob", "ann", "--dry-run=server").returncode, "the policy to apply", 60)
        yield


@pytest.mark.usefixtures("policy")
def test_a_new_job_may_name_only_its_creator_unless_it_is_restored(api):
    for user, name in (("ann", "ann"), ("oidc:Zoë <z@example.com>",) * 2, ("ann", None), ("backup", "ann")):
        assert submitted(api, user, name, "--dry-run=server").stderr == ""
    for user, name in (("bob", "ann"), ("ann", "Ann"), ("ann", "ann "), ("ann", "backup")):
        assert "must be your own user name" in submitted(api, user, name).stderr


@pytest.mark.usefixtures("policy")
def test_nobody_changes_a_jobs_submitter_and_anybody_edits_the_rest(api):
    named, nameless = (submitted(api, "ann", name).stdout.strip() for name in ("ann", None))
    for user, job, change in (
        ("bob", named, f"{SUBMITTER}=bob"),
        ("ann", named, f"{SUBMITTER}=bob"),
        ("backup", named, f"{SUBMITTER}=bob"),
        ("ann", named, f"{SUBMITTER}-"),
        ("bob", nameless, f"{SUBMITTER}=bob"),
    ):
        assert "cannot be added or changed" in as_user(api, user, "annotate", "--overwrite", job, change).stderr

    through_status = {"metadata": {"annotations": {SUBMITTER: "bob"}}, "status": {"phase": "Running"}}
    for arguments in (
        ("patch", named, "--type=merge", "-p", json.dumps({"spec": {"suspend": True}})),
        ("patch", named, "--type=merge", "--subresource=status", "-p", json.dumps(through_status)),
        ("annotate", named, nameless, "note=mine"),
    ):
        assert as_user(api, "bob", *arguments).stderr == ""
    stored = api.get(named)
    assert (stored["metadata"]["annotations"][SUBMITTER], stored["status"]["phase"]) == ("ann", "Running")

    recorded = json.dumps({"status": {"observedGeneration": 1, "submitter": "ann"}})
    api.kubectl("patch", named, "--type=merge", "--subresource=status", "-p", recorded)
    from_file = json.dumps(stored | {"metadata": {"name": stored["metadata"]["name"]}})
    assert as_user(api, "bob", "replace", "-f", "-", stdin=from_file).stderr == ""
    assert api.get(named)["status"]["submitter"] == "ann"
    assert "cannot be added or changed" in as_user(api, "bob", "annotate", named, f"{SUBMITTER}=bob").stderr
    assert as_user(api, "bob", "annotate", named, f"{SUBMITTER}=ann").stderr == ""
    assert as_user(api, "bob", "delete", named, nameless).stderr == ""
