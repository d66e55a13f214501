"""The pixels that are trained, for every kind of image file and under model.maxImagePixels."""

import io
import json
import math

import numpy as np
import peft
import pytest
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

from finetune_trainer.checks.data import check_data
from finetune_trainer.data.images import encoding
from finetune_trainer.data.images.appearance import Appearance, appearance_of
from finetune_trainer.data.images.processor import ImageProcessor
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.packing.image_feed import ImageFeed
from finetune_trainer.preparation import example_cache
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.records import open_prepared
from support import image_files
from support.companions import companions_of
from support.data import DataJob, chat
from support.image_files import DEEP, PICTURE, saved, tiff
from support.images import save_picture, save_vision_model, stock_processor, turn
from support.records import run_record

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4", "idefics3", "mistral3"]
MESSAGES = [turn("user", None, "What is it?"), turn("assistant", "A cat")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_vision_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def job_on(model, folder):
    job = DataJob(folder)
    job.model = model
    return job


def rows_of(names):
    return [{"messages": MESSAGES, "images": [name]} for name in names]


def trained_inputs(examples, index):
    """As the trainer makes them of the stored examples."""
    feed = ImageFeed(ImageProcessor(examples.images.processor_dir), 0, torch.float32)
    return feed._load(examples.images_of(index)[0].content)


def is_as_stock(examples, index, processor, image):
    text = processor.tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    stock = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")
    has_its_tokens = examples[index][0].input_ids.tolist() == stock["input_ids"][0].tolist()
    inputs = trained_inputs(examples, index)
    has_its_size = examples.images.index["values"][index] == stock["pixel_values"].numel()
    return has_its_tokens and has_its_size and all(torch.equal(value, stock[name]) for name, value in inputs.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_mode_trains_as_the_familys_own_processor_sees_it(models, tmp_path, family):
    opened = image_files.files_as_pillow_opens_them()
    files = {name: (file, ImageOps.exif_transpose(Image.open(io.BytesIO(file)))) for name, file in opened.items()}
    files |= {name: (file, Image.fromarray(own)) for name, (file, own) in image_files.files_with_their_pixels().items()}
    processor, wrong = stock_processor(models[family]), []
    for number, (file, _) in enumerate(files.values()):
        (tmp_path / f"{number}.img").write_bytes(file)
    examples = job_on(models[family], tmp_path).prepare(rows_of(f"{n}.img" for n in range(len(files)))).train

    for number, (name, (_, image)) in enumerate(files.items()):
        if not is_as_stock(examples, number, processor, image):
            wrong.append(name)
    assert wrong == []
    assert not list(examples.images.processor_dir.parent.glob("converted*"))


@pytest.mark.parametrize("pixels", image_files.files_with_their_pixels().items(), ids=lambda item: item[0])
def test_each_file_alone_has_its_pixels(pixels):
    """Equal pixels are stored once, so above one file may stand in for another."""
    _, (file, expected) = pixels
    layer = Image.fromarray(expected).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")

    image, is_converted = appearance_of(file)
    assert (np.array_equal(image, on_white), is_converted) == (True, True)


def frames(kind):
    return saved(PICTURE, kind, save_all=True, append_images=[PICTURE.rotate(180)])


@pytest.mark.parametrize(
    ("file", "words"),
    [
        *((frames(kind), "is an animation") for kind in ("GIF", "PNG", "WEBP", "AVIF")),
        (frames("TIFF"), "several pages"),
        (tiff(np.array([[-1024, 3071]], np.int16), tags={339: 2}), "values from -1024 to 3071"),
        (saved(Image.fromarray(np.array([[0, 2**20]], np.int32)), "TIFF"), "which are black and white"),
        (saved(Image.fromarray(np.array([[0, 2.5]], np.float32)), "TIFF"), "values from 0 to 2.5"),
        (saved(Image.fromarray(np.array([[0, np.nan]], np.float32)), "TIFF"), "which are black and white"),
        (tiff(DEEP[..., :3], tags={284: 2}), "a plane for each colour"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_file_that_would_lose_content_is_refused_by_name(file, words):
    with pytest.raises(BadRow, match=words):
        appearance_of(file)


def test_a_run_that_began_on_other_pixels_resumes_on_them(models, tmp_path, monkeypatch):
    """Earlier versions stored every file as it was, and dropped its transparency."""
    job, clear = job_on(models["gemma3"], tmp_path), Image.fromarray(image_files.RGBA)
    clear.save(tmp_path / "a.png")
    assignment = job.assignment(rows_of(["a.png"]))
    with monkeypatch.context() as earlier:
        earlier.setattr(encoding, "appearance_of", lambda _: Appearance(load_image(clear), is_converted=False))
        earlier.setattr(example_cache, "TOKEN_RULES", 2)
        began = job.prepare()
    hashes = {"data_hash": began.data_hash, "inputs_hash": began.inputs_hash}
    prepare(assignment, run_record(assignment.spec, token_rules=2, **hashes))

    resumed = open_prepared(assignment)
    assert resumed.data_hash == began.data_hash != job.prepare().data_hash
    assert is_as_stock(resumed.train, 0, stock_processor(job.model), load_image(clear))


def nest_settings(folder):
    """As transformers 5 saves a processor."""
    outer, inner = (json.loads((folder / f"{name}processor_config.json").read_text()) for name in ("", "pre"))
    (folder / "processor_config.json").write_text(json.dumps(outer | {"image_processor": inner}))


def with_older_keys(folder):
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"min_pixels": 512, "max_pixels": 2048}))


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        *((family, None) for family in FAMILIES if family != "gemma4"),
        ("idefics3", nest_settings),
        ("qwen3_vl", with_older_keys),
    ],
)
def test_the_exported_processor_keeps_the_pixel_limit_as_training_did(tmp_path, family, edit):
    job, limit = job_on(save_vision_model(tmp_path / "base", family), tmp_path), 300
    if edit:
        edit(job.model)
    sizes = [(90, 60), (64, 64), (20, 70), (9, 7)]
    pictures = [save_picture(tmp_path / f"{number}.png", size) for number, size in enumerate(sizes)]
    rows, sections = rows_of(file.name for file in pictures), {"model": {"maxImagePixels": limit}, "lora": {}}
    unlimited = job.prepare(rows)
    companions, _, note = companions_of(job, rows, **sections)
    prepared = job.prepare(rows, **sections)

    processor = stock_processor(tmp_path / "export")
    for number, file in enumerate(pictures):
        assert is_as_stock(prepared.train, number, processor, Image.open(file))
        assert trained_inputs(prepared.train, number)["pixel_values"].numel() <= limit * (6 if "qwen" in family else 3)
    assert check_data(job.assignment(**sections), 0).data_hash == prepared.data_hash
    is_changed = family != "gemma3"
    assert (prepared.data_hash != unlimited.data_hash, "image processor" in (note or "")) == (is_changed, is_changed)
    text_only, _, _ = companions_of(job, [chat("user: A", "assistant: B")], **sections)
    assert text_only.changed == companions.changed


def with_budget(folder, tokens):
    settings, config = (json.loads((folder / name).read_text()) for name in ("processor_config.json", "config.json"))
    settings["image_processor"]["max_soft_tokens"] = config["vision_config"]["default_output_length"] = tokens
    (folder / "processor_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("limit", "budget"), [(1120, 70), (4479, 140), (10**6, 280)])
def test_gemma_4_takes_the_largest_budget_within_the_limit_and_exports_it(tmp_path, limit, budget):
    """A token of the tiny model covers 16 pixels."""
    job = job_on(save_vision_model(tmp_path / "base", "gemma4_large"), tmp_path)
    with_budget(job.model, 280)
    sizes = [(90, 60), (9, 7), (1, 500), (301, 2)]
    pictures = [save_picture(tmp_path / f"{number}.png", size) for number, size in enumerate(sizes)]
    rows, sections = rows_of(file.name for file in pictures), {"model": {"maxImagePixels": limit}}
    companions, _, _ = companions_of(job, rows, **sections)
    examples = job.prepare(rows, **sections).train

    processor = stock_processor(tmp_path / "export")
    assert all(is_as_stock(examples, number, processor, Image.open(file)) for number, file in enumerate(pictures))
    assert processor.image_processor.max_soft_tokens == budget
    assert json.loads(companions.tuned["config.json"])["vision_config"]["default_output_length"] == budget
    assert "set 1120 or more" in job.refusal(rows, model={"maxImagePixels": 1119}).message


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma4"])
def test_a_job_that_had_to_ignore_its_images_still_leaves_them_out(models, tmp_path, family):
    job, rows = job_on(models[family], tmp_path), rows_of([save_picture(tmp_path / "a.png").name, "missing.png"])
    prepared = job.prepare(rows, dataset={"ignore": ["images"]})

    assert (len(prepared.train), prepared.train.images) == (2, None)
    assert "does not exist" in job.refusal(rows).message


@pytest.mark.parametrize("name", ["alpaca", "chatml"])
def test_the_named_templates_refuse_images(models, tmp_path, name):
    job, rows = job_on(models["qwen2_5_vl"], tmp_path), rows_of([save_picture(tmp_path / "a.png").name])

    assert f"{name} has no place for them" in job.refusal(rows, model={"chatTemplate": name}).message


@pytest.mark.parametrize(("family", "least"), [("qwen3_vl", 64), ("gemma3", 256), ("idefics3", 256), ("mistral3", 64)])
def test_a_limit_that_the_processor_cannot_keep_is_refused_with_one_that_it_can(models, tmp_path, family, least):
    job, rows = job_on(models[family], tmp_path), rows_of([save_picture(tmp_path / "a.png", (40, 40)).name])

    for own in (rows, [chat("user: A", "assistant: B")]):
        error = job.refusal(own, model={"maxImagePixels": least - 1})
        assert (error.field, f"set {least} or more" in error.message) == ("spec.model.maxImagePixels", True)
    assert math.prod(job.prepare(rows, model={"maxImagePixels": least}).train.images_of(0)[0].grid) in (1, 4)


def test_gemma_4_12b_is_refused_by_name(tmp_path):
    job = job_on(save_vision_model(tmp_path / "base", "gemma4_large"), tmp_path)
    config = job.model / "config.json"
    config.write_text(config.read_text().replace('"model_type": "gemma4', '"model_type": "gemma4_unified'))

    assert "Gemma 4 except 12B" in job.refusal(rows_of([save_picture(tmp_path / "a.png").name])).message


def test_a_limit_on_a_model_without_images_is_refused(tmp_path):
    error = DataJob(tmp_path).refusal([chat("user: A", "assistant: B")], model={"maxImagePixels": 10**6})

    assert error.field == "spec.model.maxImagePixels"


@pytest.mark.parametrize("base_is_nested", [False, True])
@pytest.mark.parametrize("adapter_is_nested", [False, True])
def test_an_adapters_processor_and_template_hold_wherever_each_keeps_them(tmp_path, base_is_nested, adapter_is_nested):
    base, adapter = save_vision_model(tmp_path / "base", "idefics3"), tmp_path / "adapter"
    template = json.loads((base / "tokenizer_config.json").read_text())["chat_template"]
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    config = peft.LoraConfig(r=2, target_modules=r".*text_model.*q_proj")
    peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config).save_pretrained(adapter)
    own = AutoProcessor.from_pretrained(base, do_image_splitting=False)
    own.chat_template = own.tokenizer.chat_template = "Hello" + template
    for part in [own] if adapter_is_nested else [own.tokenizer, own.image_processor]:
        part.save_pretrained(adapter)
    if base_is_nested:
        nest_settings(base)
    picture = save_picture(tmp_path / "a.png")
    job, rows = job_on(adapter, tmp_path), rows_of([picture.name])
    companions_of(job, rows, lora={})
    prepared = job.prepare(lora={})

    exported = AutoProcessor.from_pretrained(tmp_path / "export")
    assert all(is_as_stock(prepared.train, 0, processor, Image.open(picture)) for processor in (own, exported))
    assert exported.chat_template == own.chat_template
    assert json.loads((tmp_path / "export/preprocessor_config.json").read_text())["do_image_splitting"] is False
    assert check_data(job.assignment(lora={}), 0).data_hash == prepared.data_hash
