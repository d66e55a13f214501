"""The rows of a classifier: their columns, their tokens and their labels, as people store them."""

import json

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value
from transformers import AutoTokenizer

from support.data import DataJob, chat, jsonl, marked, save_model_stub, warned
from support.labelled import add_special_tokens_around_texts

CLASSIFY = {"objective": "classification"}


class LabelJob(DataJob):
    def assignment(self, content=None, name="rows.jsonl", **sections):
        return super().assignment(content, name, **sections | {"training": CLASSIFY | sections.get("training", {})})

    def held_out(self, *labels):
        (self.folder / "eval.jsonl").write_text(jsonl(rows(*labels, opening="Other")))
        return {"evalUri": str(self.folder / "eval.jsonl")}

    def make_classifier(self, *names, **config):
        head = {"architectures": ["LlamaForSequenceClassification"], "id2label": dict(enumerate(names))}
        save_model_stub(self.model, **head | config)


@pytest.fixture
def job(tmp_path):
    return LabelJob(tmp_path)


def rows(*labels, opening="Text"):
    return [{"text": f"{opening} {number}", "label": label} for number, label in enumerate(labels)]


def table(*labels):
    quoted = (label.replace('"', '""') for label in labels)
    return "text,label\n" + "".join(f'Text {number},"{label}"\n' for number, label in enumerate(quoted))


def labels_of(examples):
    classes = examples.classes
    return [[classes.names[label] for label in classes[index]] for index in range(len(examples))]


def tokens_of(examples):
    return [sequence.input_ids.tolist() for (sequence,) in examples]


@pytest.mark.parametrize(
    ("in_json", "in_csv", "names", "of_rows"),
    [
        (["b", "a", "b"], [" b", "a ", "b"], ["a", "b"], [["b"], ["a"], ["b"]]),
        ([10, 2, -1], ["10", "2", "-1"], ["-1", "2", "10"], [["10"], ["2"], ["-1"]]),
        ([1.0, 0, "1"], ["1.000e+00", "0.0", "1"], ["0", "1"], [["1"], ["0"], ["1"]]),
        ([True, False, True], ["TRUE", "False", "True"], ["false", "true"], [["true"], ["false"], ["true"]]),
        (["[other]", "a, b"], ["[other]", "a, b"], ["[other]", "a, b"], [["[other]"], ["a, b"]]),
        ([["b", "a"], [], "c"], ["['a' 'b']", "[]", '["c"]'], ["a", "b", "c"], [["a", "b"], [], ["c"]]),
        ([[10, 2], [2]], ["[2, 10]", "[2]"], ["2", "10"], [["2", "10"], ["2"]]),
        ([[1, 0, 1], [0, 0, 1]], ["[1. 0. 1.]", "[False, False, True]"], ["0", "1", "2"], [["0", "2"], ["2"]]),
    ],
)
def test_labels_are_sorted_and_the_same_in_every_format(job, in_json, in_csv, names, of_rows):
    prepared, from_csv = job.prepare(rows(*in_json)), job.prepare(table(*in_csv), "rows.csv")

    assert (prepared.labels.names, labels_of(prepared.train)) == (names, of_rows)
    assert prepared.labels.multi_label == isinstance(in_json[0], list)
    assert (from_csv.labels, from_csv.data_hash) == (prepared.labels, prepared.data_hash)


@pytest.mark.parametrize("is_list", [False, True])
def test_a_class_label_feature_gives_its_names(job, is_list):
    kind = ClassLabel(names=["spam", "ham"])
    features = Features(text=Value("string"), label=List(kind) if is_list else kind)
    Dataset.from_list(rows([0, 1], [1]) if is_list else rows(0, 1), features).to_parquet(job.folder / "rows.parquet")

    prepared = job.prepare(name="rows.parquet")
    assert prepared.labels.names == ["ham", "spam"]
    assert labels_of(prepared.train) == ([["ham", "spam"], ["ham"]] if is_list else [["spam"], ["ham"]])


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ([1, 2.5], "line 2: the label 2.5 is not a whole number, so the task is regression"),
        (["0,5", "3"], "so the task is regression"),
        ([[0.9, 0.1], [0, 1]], "so the task is regression"),
        (["a", None], "line 2: it has no label in field label"),
        (["a", "#N/A"], "line 2: it has no label in field label"),
        ([0, 1, "NA"], "line 3: 'NA' looks like a missing label"),
        (["a", " "], "line 2: it has no label in field label"),
        (["a", {"name": "b"}], "must be a label or a flat list of labels, and holds an object"),
        (["a", "[b, c]"], "is not a readable list"),
        (["card fee", "b", "Card_fee"], "line 3: some labels differ only in case or spacing: card fee / Card_fee"),
        (["caf\u00e9", "cafe\u0301"], "differ only in case or spacing"),
        (["a", "b", "a; b"], "line 3: 'a; b' joins several labels"),
        ([[2, 0, 2], [0, 1, 2]], "line 1: its list has a label twice"),
        (["a", "a"], "only the label 'a', and a classifier needs at least two"),
        (["a", "word " * 50], "holds a text, while a label is one line"),
        ([f"id-{number}" for number in range(40)], "40 different values in 40 rows"),
        ([[f"a{number}", f"b{number}"] for number in range(5001)], "at most 10,000 labels"),
    ],
)
def test_a_column_that_holds_no_classes_is_refused_with_the_cause(job, labels, complaint):
    assert complaint in job.refusal(rows(*labels)).message


def test_rows_without_a_label_or_a_text_count_as_bad_rows(job):
    prepared = job.prepare([*rows("a", None, "b"), {"text": " ", "label": "c"}], dataset={"maxBadRows": 2})

    assert (prepared.labels.names, prepared.facts.data.dropped) == (["a", "b"], 2)


@pytest.mark.parametrize(
    ("header", "columns", "complaint"),
    [
        ("text,label,category", None, "the label could be in any of the columns label, category"),
        ("text,sentence,label", None, "the text to classify could be in any of the columns text, sentence"),
        ("text,other,rest", None, "name them, as in {text: COLUMN, label: COLUMN}"),
        ("text,other,labels", {"label": "lable"}, "it has no column lable"),
        ("text,other,label", {"text": "label", "label": "label"}, "cannot be both the text and its label"),
        ("text,other,label", {"answer": "label"}, "set columns.label to label instead"),
    ],
)
def test_columns_are_never_guessed(job, header, columns, complaint):
    assert complaint in job.refusal(f"{header}\nx,y,z\nu,v,w\n", "rows.csv", dataset={"columns": columns}).message


@pytest.mark.parametrize("dataset", [{"columns": {"label": "Category"}}, {"ignore": ["label"]}])
def test_a_setting_decides_between_two_label_columns(job, dataset):
    prepared = job.prepare("Review,label,Category\nx,0,z\nu,1,w\n", "rows.csv", dataset=dataset)

    assert labels_of(prepared.train) == [["z"], ["w"]]


def test_a_second_text_is_not_lost_silently(job):
    pairs = [row | {"hypothesis": "It follows from the text."} for row in rows("a", "b")]

    assert len(job.prepare_without(["hypothesis"], pairs).train) == 2
    assert warned(job.prepare(pairs, dataset={"columns": {"text": "text"}}), "the model does not read hypothesis")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [None, 8])
def test_a_text_has_the_tokens_of_stock_also_when_it_is_truncated(tmp_path, side, max_length):
    job, texts = LabelJob(tmp_path, truncation_side=side), ["What is the fee? ", "abcdef", "x"]
    add_special_tokens_around_texts(job.model)

    content = [{"text": text, "label": number % 2} for number, text in enumerate(texts)]
    prepared = job.prepare(content, training={"maxLength": max_length})
    stock = AutoTokenizer.from_pretrained(job.model)(texts, truncation=bool(max_length), max_length=max_length)
    assert tokens_of(prepared.train) == stock["input_ids"]
    assert (prepared.facts.data.truncated, prepared.new_token_ids) == (1 if max_length else 0, [])


def test_a_text_beyond_the_context_is_dropped_only_with_consent(job):
    save_model_stub(job.model, max_position_embeddings=32)

    prepared = job.prepare_without(["longRows"], [*rows("a", "b"), {"text": "x" * 40, "label": "c"}])
    assert (prepared.labels.names, prepared.facts.data.dropped) == (["a", "b"], 1)


def test_max_length_cannot_go_beyond_a_table_of_positions(job):
    save_model_stub(job.model, model_type="bert", max_position_embeddings=32)

    error = job.refusal([*rows("a", "b"), {"text": "x" * 40, "label": "c"}], training={"maxLength": 64})
    assert (error.field, "only 32 position embeddings" in error.message) == ("spec.training.maxLength", True)


def test_a_chat_is_rendered_whole_whoever_speaks_last(job):
    chats = [chat("user: Hi", "assistant: Go away", label=False), chat("user: Hi", label=True)]

    prepared = job.prepare(chats, dataset={"system": "Judge."})
    system = [{"role": "system", "content": "Judge."}]
    stock = AutoTokenizer.from_pretrained(job.model).apply_chat_template([system + row["messages"] for row in chats])
    assert (tokens_of(prepared.train), labels_of(prepared.train)) == (stock["input_ids"], [["false"], ["true"]])


def test_what_the_template_drops_from_a_chat_needs_consent(job):
    answer = {"role": "assistant", "content": "Yes", "reasoning_content": "Let me think."}
    prepared = job.prepare_without(["reasoning"], [chat("user: Hi", answer, label="a"), chat("user: Ho", label="b")])

    assert "think" not in marked(prepared)[0]


def test_the_labels_of_a_mix_are_joined(job):
    (job.folder / "other.csv").write_text("body,kind\nOne,10\nTwo,2\n")
    other = {"uri": str(job.folder / "other.csv"), "columns": {"label": "kind"}, "repeat": 2}

    mix = {"uri": None, "mix": [{"uri": str(job.folder / "rows.jsonl")}, other]}
    prepared = job.prepare(rows(2, 3), dataset=mix)
    assert prepared.labels.names == ["2", "3", "10"]
    assert labels_of(prepared.train) == [["2"], ["3"], ["10"], ["2"], ["10"], ["2"]]


def test_the_data_hash_covers_the_labels(job):
    variants = [("a", "b", "a"), ("a", "b", "b"), ("a", "c", "a"), (["a"], ["b"], ["a"])]

    assert len({job.prepare(rows(*labels)).data_hash for labels in variants}) == len(variants)


def test_texts_that_differ_only_in_their_last_token_are_different_rows(job):
    prepared = job.prepare(rows(*"abababab"), dataset={"evalFraction": 0.25})

    assert (len(prepared.eval), prepared.facts.data.warnings) == (2, [])
    assert [row.prompt for row in prepared.held_out_rows] == [f"Text {row.line - 1}" for row in prepared.held_out_rows]


def test_one_text_with_two_labels_is_named(job):
    assert warned(job.prepare(rows("a", "b") + rows("b")), "1 text has two labels or more, such as 'a' and 'b'")


def test_a_held_out_label_that_was_never_trained_is_named(job):
    prepared = job.prepare(rows("a", "b"), dataset=job.held_out("a", "new"))
    assert (prepared.labels.names, labels_of(prepared.eval)) == (["a", "b"], [["a"], ["new"]])
    assert warned(prepared, "never trained on, and so counts as wrong: new (first: eval.jsonl, line 2)")

    assert warned(job.prepare(rows(*"abcd"), dataset={"evalFraction": 0.25}), "since no training row has it")
    assert "none of the held-out labels (0, 1)" in job.refusal(rows("a", "b"), dataset=job.held_out(0, 1)).message


@pytest.mark.parametrize("labels", [("BAD", "GOOD"), ("bad", "good"), (1, 0)])
def test_a_job_of_no_steps_has_the_models_own_labels(job, labels):
    job.make_classifier("GOOD", "BAD", "MIXED")

    prepared = job.prepare(rows(*labels), training={"maxSteps": 0})
    assert (prepared.labels.names, labels_of(prepared.eval)) == (["GOOD", "BAD", "MIXED"], [["BAD"], ["GOOD"]])
    assert warned(prepared, "are read by the model's id2label") == (labels[0] != "BAD")


def test_a_job_of_no_steps_needs_a_classifier_that_fits(job):
    no_steps = {"training": {"maxSteps": 0}}
    assert "needs a model that already predicts labels" in job.refusal(rows("a", "b"), **no_steps).message

    job.make_classifier("a", "b", problem_type="single_label_classification")
    assert "gives each row exactly one" in job.refusal(rows(["a", "b"], ["a"]), **no_steps).message

    job.make_classifier("a", "b", "c", problem_type="multi_label_classification")
    assert "have 2 items, and the model has 3 labels" in job.refusal(rows([0, 1], [1, 0]), **no_steps).message


def test_a_job_of_no_steps_may_have_each_label_once_and_counts_what_it_truncates(job):
    names = [f"label {number}" for number in range(40)]
    job.make_classifier(*names)

    assert job.prepare(rows(*names), training={"maxSteps": 0, "maxLength": 6}).facts.data.truncated == 30


def test_held_out_rows_do_not_make_a_job_multi_label(job):
    assert "evalUri has lists" in job.refusal(rows("a", "b"), dataset=job.held_out(["a", "b"])).message


def test_a_second_stage_names_the_labels_that_it_loses(job):
    job.make_classifier("a", "b", "c")

    assert warned(job.prepare(rows("b", "a")), "cannot give them any more: c")


def test_other_objectives_point_to_this_one(tmp_path):
    job, advice = DataJob(tmp_path), "To predict label, set spec.training.objective to classification"

    assert advice in job.refusal([{"prompt": "A", "completion": "B", "label": 1}]).message
    assert advice in job.refusal([{"sentence": "A", "label": 1}]).message
    assert warned(job.prepare(json.dumps(rows("a", "b")), "rows.json"), advice)
