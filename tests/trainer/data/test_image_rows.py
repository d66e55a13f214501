"""Rows with images, as users write them, and what preparation makes of them."""

import base64
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from finetune_api.reasons import Reason
from support.commands import finetune
from support.data import DataJob, chat, jsonl, marked, warned
from support.hub import hub  # noqa: F401
from support.images import save_picture, save_vision_model, turn
from support.runs import TinyJob

ANSWER = turn("assistant", "A cat")
ROW = {"messages": [turn("user", None, "What is it?"), ANSWER], "images": ["pictures/a.png"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl")


@pytest.fixture
def job(tmp_path, model):
    job = DataJob(tmp_path)
    job.model = model
    save_picture(tmp_path / "pictures/a.png")
    return job


def with_part(part):
    return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}, ANSWER]}


def test_every_way_to_give_an_image_makes_the_same_example(job):
    content = (job.folder / "pictures/a.png").read_bytes()
    encoded = base64.b64encode(content).decode()
    url = f"data:image/png;base64,{encoded}"
    Image.open(job.folder / "pictures/a.png").save(job.folder / "pictures/a.bmp")
    sharegpt = [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "A cat"}]
    rows = [
        ROW | {"images": ["pictures\\a.bmp"]},
        ROW | {"images": [url]},
        {"conversations": sharegpt, "image": "./pictures/a.png"},
        {"prompt": "What is it?", "completion": "A cat", "images": [{"path": str(job.folder / "pictures/a.png")}]},
        with_part({"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        with_part({"type": "image", "image": "pictures/a.png"}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}),
    ]
    table = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([ROW | {"images": [{"bytes": content, "path": "gone.png"}]}]), table)
    expected = job.prepare([ROW])
    found = [job.prepare([row]) for row in rows] + [job.prepare(table.getvalue(), name="rows.parquet")]
    found.append(job.prepare("prompt,completion,image\r\n<image>What is it?,A cat,pictures/a.png\r\n", name="rows.csv"))

    assert {prepared.data_hash for prepared in found} == {expected.data_hash}
    assert [prepared.facts.data.warnings for prepared in found] == [[]] * len(found)
    assert marked(expected)[0].count("<|image_pad|>") == expected.facts.data.images.tokens == 6


def test_the_hash_covers_the_pixels_and_the_store_holds_each_file_once(job):
    first = job.prepare([ROW] * 3)
    assert len(first.train.images.content) == (job.folder / "pictures/a.png").stat().st_size
    save_picture(job.folder / "pictures/a.png", seed=1)
    second = job.prepare([ROW] * 3)

    assert marked(first) == marked(second)
    assert (first.data_hash != second.data_hash, first.inputs_hash != second.inputs_hash) == (True, True)


@pytest.mark.parametrize("is_mix", [False, True])
def test_files_of_one_name_each_have_their_own_images(job, is_mix):
    pictures = {}
    for seed, name in enumerate(("first", "second", "val")):
        pictures[name] = save_picture(job.folder / name / "pictures/a.png", seed=seed).read_bytes()
        (job.folder / name / "data.jsonl").write_text(jsonl([ROW | {"messages": [turn("user", None, name), ANSWER]}]))
    first, second, val = (str(job.folder / name / "data.jsonl") for name in pictures)
    sources = {"uri": None, "mix": [{"uri": first}, {"uri": second}]} if is_mix else {"uri": first}
    prepared = job.prepare(dataset=sources | {"evalUri": val})

    trained = [bytes(prepared.train.images_of(index)[0].content) for index in range(len(prepared.train))]
    assert trained == [pictures["first"], pictures["second"]][: 1 + is_mix]
    assert bytes(prepared.eval.images_of(0)[0].content) == pictures["val"]


@pytest.mark.parametrize("owner", ["job-uid", "local"])
def test_images_beside_rows_on_the_hub_are_fetched(job, hub, owner):  # noqa: F811
    files = {"data/train.jsonl": jsonl([ROW | {"images": ["../pictures/a.png"]}]).encode(), "pictures/b.png": b"unused"}
    hub.push("datasets/acme/seen", files | {"pictures/a.png": (job.folder / "pictures/a.png").read_bytes()})

    prepared = job.prepare(owner=owner, dataset={"uri": "hf://datasets/acme/seen"})
    assert (prepared.data_hash, prepared.facts.data.warnings) == (job.prepare([ROW]).data_hash, [])
    assert "pictures/b.png" not in hub.downloads


@pytest.mark.slow
def test_images_beside_rows_on_s3_are_fetched(job, s3, s3_server):
    rows = jsonl([ROW, ROW | {"images": ["gone.png"]}, ROW | {"images": ["../../other/a.png"]}]).encode()
    content = (job.folder / "pictures/a.png").read_bytes()
    s3_server.files.pipe({f"{s3}/data/rows.jsonl": rows, f"{s3}/data/pictures/a.png": content})

    prepared = job.prepare(dataset={"uri": f"{s3}/data", "maxBadRows": 2}, output={"uri": f"{s3}/output"})
    assert prepared.data_hash == job.prepare([ROW]).data_hash
    assert bytes(prepared.train.images_of(0)[0].content) == content


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (ROW | {"images": ["gone.png"]}, "'gone.png' does not exist"),
        (ROW | {"images": ["pictures"]}, "does not exist"),
        (ROW | {"images": ["cut.png"]}, "truncated or damaged"),
        (ROW | {"images": ["rows.jsonl"]}, "is not in a supported format (JPEG, PNG"),
        (ROW | {"images": ["huge.png"]}, "million pixels; scale it down"),
        (ROW | {"images": ["thin.png"]}, "is 500 x 1, which the model's processor refuses"),
        (ROW | {"images": ["../outside.png"]}, "outside the dataset's volume"),
        (ROW | {"images": ["link.png"]}, "outside the dataset's volume"),
        (ROW | {"images": ["https://example.invalid/a.png"]}, "is a URL, which is not fetched"),
        (ROW | {"images": ["data:image/png;base64,abcde"]}, "base64 is truncated"),
        (ROW | {"images": [7]}, "must be a path"),
        (ROW | {"images": []}, "placeholders for 1 of the row's images, and it lists 0"),
        (ROW | {"images": ["pictures/a.png"] * 2}, "placeholders for 1 of the row's images, and it lists 2"),
        (ROW | {"messages": [turn("user", "Draw"), turn("assistant", None)]}, "an answer holds an image"),
        (chat("user: What is <|image_pad|>?", "assistant: A token"), "holds an image token"),
        (chat("user: <image>\ufdd0", "assistant: A cat", images=ROW["images"]), "is a Unicode noncharacter"),
    ],
)
def test_a_row_whose_image_cannot_be_used_is_a_bad_row_with_its_line(job, row, words):
    volume = job.folder / "volume"
    content = save_picture(volume / "pictures/a.png").read_bytes()
    (volume / "cut.png").write_bytes(content[: len(content) // 2])
    (volume / "link.png").symlink_to(save_picture(job.folder / "outside.png"))
    save_picture(volume / "thin.png", (500, 1))
    if "huge.png" in row.get("images", ()):
        Image.new("1", (8100, 8100)).save(volume / "huge.png")

    error = job.refusal([ROW, row], name="volume/rows.jsonl")
    assert (error.message.startswith("rows.jsonl, line 2: "), words in error.message) == (True, True), error.message
    assert job.prepare([ROW, row], name="volume/rows.jsonl", dataset={"maxBadRows": 1}).facts.data.examples == 1


def test_broken_bytes_in_parquet_are_a_bad_row(job):
    table = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([ROW | {"images": [{"bytes": b"\x89PNG\xff", "path": None}]}]), table)

    assert job.refusal(table.getvalue(), name="rows.parquet").message.startswith("rows.parquet, row 1: the image 1 is")


def test_on_a_claim_a_path_may_go_anywhere_inside_it(job):
    row = ROW | {"images": ["../pictures/a.png"]}

    assert job.prepare([row], name="rows/a.jsonl", dataset={"uri": "pvc://data/rows/a.jsonl"}).facts.data.images.count


def test_a_cut_never_falls_inside_an_image(job):
    row = {"messages": ROW["messages"] * 2, "images": ROW["images"] * 2}
    ids = job.prepare([row]).train[0][0].input_ids.tolist()
    second = [place for place, token in enumerate(ids) if token == ids[4]][6:]

    for length, kept, images in [(second[2], second[0], 1), (second[-1], second[0], 1), (second[-1] + 1, None, 2)]:
        prepared = job.prepare([row], training={"maxLength": length})
        assert (prepared.train.lengths.tolist(), len(prepared.train.images_of(0))) == ([kept or length], images)
        assert warned(prepared, "truncated at maxLength")


@pytest.mark.parametrize(
    ("row", "sections", "words"),
    [
        (ROW | {"videos": ["a.mp4"]}, {}, "field videos: audio, video"),
        (with_part({"type": "input_audio", "input_audio": {"data": "a"}}), {}, "of type input_audio"),
        (with_part({"type": "video", "video": "a.mp4"}), {}, "of type video"),
        ({"text": "A cat", "image": "pictures/a.png"}, {}, "only in chats"),
        (
            {"prompt": "A", "chosen": "B", "rejected": "C", "images": ["pictures/a.png"]},
            {"training": {"objective": "dpo"}},
            "not in pairs",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(job, row, sections, words):
    error = job.refusal([row], dataset={"maxBadRows": 9}, **sections)

    assert (error.reason, words in error.message) == (Reason.DATASET_INVALID, True), error.message


def test_a_template_that_drops_images_and_a_mark_without_one_are_named(job):
    text_only = (
        "{% for m in messages %}{{ m.content if m.content is string else m.content[-1].text }}<|im_end|>{% endfor %}"
    )

    assert "leaves out an image" in job.refusal([ROW], model={"chatTemplate": text_only}).message
    rows = [ROW, chat("user: <image>What is it?", "assistant: A cat")]
    assert warned(job.prepare_without(["images"], rows), "has no image")


def test_check_counts_images_and_their_tokens(job, model):
    (job.folder / "rows.jsonl").write_text(jsonl([ROW, ROW, chat("user: A", "assistant: B")]))
    spec = {"model": {"uri": str(model)}, "dataset": {"uri": "rows.jsonl"}, "output": {"uri": "out"}}
    manifest = TinyJob.write(job.folder, "job", spec).manifest

    shown = " ".join(finetune("check", "-f", manifest).out.split())
    assert ("2, as 12 tokens" in shown, "<|image_pad|> x 6" in shown) == (True, True), shown
    assert json.loads(finetune("check", "-f", manifest, "-o", "json").out)["images"]["count"] == 2


def test_other_trainers_rows_give_the_same_example(job):
    path, exchange = "pictures/a.png", {"question": "What is it?", "answer": "A cat"}
    encoded = base64.b64encode((job.folder / path).read_bytes()).decode()
    job.assignment([{"file_name": "a.png"} | exchange], "pictures/metadata.jsonl")
    forms = [
        {"images": [path], "texts": [{"user": "What is it?", "assistant": "A cat", "source": "pets"}]},
        {"conversations": [{"from": "user", "value": f"<img>{path}</img>What is it?"}, ANSWER]},
        with_part({"type": "image_url", "value": path}),
        with_part({"image": {"format": "png", "source": {"bytes": encoded}}}),
        with_part({"inlineData": {"mimeType": "image/png", "data": encoded}}),
        {"images": [path], "image": path, "file": "a.png"} | exchange,
    ]
    expected = job.prepare([ROW]).data_hash

    assert [job.prepare([row]).data_hash for row in forms] == [expected] * len(forms)
    assert job.prepare(name="pictures").data_hash == expected
    assert job.prepare([{"Photo": path} | exchange], dataset={"columns": {"images": "photo"}}).data_hash == expected


@pytest.mark.parametrize("columns", [None, {"prompt": "question", "completion": "answer"}])
@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"photo": "pictures/a.png"}, "images"),
        ({"source": "https://example.com/a.JPG?size=2"}, "images"),
        ({"scan": {"path": "a.tiff"}}, "images"),
        ({"blob": "iVBORw0KGgoAAAANSUhEUg"}, "images"),
        ({"images": ["pictures/a.png"], "image": "pictures/b.png"}, "image"),
        ({"image": "pictures/a.png", "after": "later/a.png"}, "after"),
    ],
)
def test_images_in_a_column_that_is_not_read_need_consent(job, columns, fields, word):
    row = {"question": "Is a.png a cat?", "answer": "Yes"} | fields

    assert len(job.prepare_without([word], [row], dataset={"columns": columns}).train) == 1


@pytest.mark.parametrize("columns", [None, {"messages": "messages"}])
@pytest.mark.parametrize(
    "row",
    [
        ROW,
        chat("user: <image>\nWhat is it?", "assistant: A cat", image="pictures/a.png"),
        chat("user: <img>pictures/a.png</img>What is it?", "assistant: A cat"),
        chat({"role": "user", "content": "What is it?", "images": ["pictures/a.png"]}, "assistant: A cat"),
        with_part({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
    ],
)
def test_a_text_model_trains_the_text_alone_once_the_user_lets_the_images_go(tmp_path, row, columns):
    job = DataJob(tmp_path)
    prepared = job.prepare_without(["images"], [row], dataset={"columns": columns})

    assert marked(prepared) == marked(job.prepare([chat("user: What is it?", "assistant: A cat")]))


def test_an_image_in_a_tools_result_is_written_as_the_template_writes_its_parts(job):
    template = json.loads((job.model / "tokenizer_config.json").read_text())["chat_template"]
    template = template.replace(
        "{{ '<|im_end|>", "{{ message.tool_calls | tojson if message.tool_calls }}{{ '<|im_end|>"
    )
    parts = [{"type": "image", "image": "pictures/a.png"}, {"type": "text", "text": "Taken."}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "name": "look", "arguments": {}}]}
    results = [
        {"role": "tool", "tool_call_id": "c", "content": parts},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": parts}]},
    ]
    rows = [chat("user: Look", call, result, ANSWER) for result in results]
    openai, anthropic = marked(job.prepare(rows, model={"chatTemplate": template}))

    assert openai == anthropic
    assert re.search(r"tool\n<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>Taken\.<\|im_end", openai)


def test_placeholders_for_boxes_are_refused_by_name(job):
    row = chat("user: <image>Where is it?", "assistant: <bbox>", images=["pictures/a.png"], objects={"bbox": [[1, 2]]})

    assert "<bbox> stands for an item of the column objects" in job.refusal([row]).message
