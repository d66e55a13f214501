"""A run on images resumes, and its result works with stock's processor and class."""

import io
import json
import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from finetune_api.errors import JobError
from finetune_trainer.data.sources.model_parts import is_unused
from finetune_trainer.generation.sampler import Sampler
from finetune_trainer.output.export.settings import tuned_config
from finetune_trainer.preparation.records import open_prepared
from support.architectures import load_stock
from support.commands import finetune
from support.data import jsonl
from support.exports import tensors_in
from support.image_files import DEEP, RGBA, png
from support.images import save_picture, save_vision_model, stock_image_loss, stock_inputs, stock_processor, turn
from support.runs import Killed, TinyJob, kill_at

pytestmark = pytest.mark.slow

ORIGINAL = "original_max_position_embeddings"
QUESTION = turn("user", None, "What is it?")
ROWS = [{"messages": [QUESTION, turn("assistant", name)], "images": [f"{name}.png"]} for name in ("cat", "dog", "hen")]


def image_job(folder, model_type, **sections):
    save_vision_model(folder / "base", model_type)
    for seed, row in enumerate(ROWS):
        save_picture(folder / row["images"][0], seed=seed)
    (folder / "rows.jsonl").write_text(jsonl(ROWS))
    (folder / "other-rows.jsonl").write_text(jsonl(ROWS).replace("What is it?", "What is that?"))
    spec = {"model": {"uri": "base"}, "dataset": {"uri": "other-rows.jsonl", "evalUri": "rows.jsonl"}}
    spec["training"] = {"batchSize": 2, "maxSteps": 3, "learningRate": 1e-2}
    return TinyJob.write(folder, "job", spec).variant("job", **sections)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "qwen2_5_vl"])
def test_a_run_resumes_on_its_own_pixels_and_exports_a_model_with_its_tower(tmp_path, model_type):
    job = image_job(tmp_path, model_type, checkpoint={"everySteps": 1})
    straight = job.variant("straight")
    straight.train()
    with pytest.raises(Killed):
        job.train(before=kill_at(3, "saving"))
    save_picture(tmp_path / "cat.png", seed=9)
    assert "on other data" in finetune("run", "-f", job.manifest).err
    save_picture(tmp_path / "cat.png", seed=0)
    job.train(2)

    assert job.record()["starts"][-1]["fromStep"] > 0
    losses = [[line["loss"] for line in own.metrics()] for own in (job, straight)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    exported = job.output / "model"
    assert "pipeline_tag: image-text-to-text" in (exported / "README.md").read_text()
    loss = stock_image_loss(load_stock(exported), stock_processor(exported), ROWS, tmp_path)
    assert loss.item() == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-4)
    assert job.record()["exportChecks"]["model"]["loadedLoss"]
    tower = {name: value for name, value in tensors_in(job.base).items() if is_unused(name, multimodal=True)}
    assert tower
    assert job.weights().keys() == tensors_in(job.base).keys()
    assert all(torch.equal(job.weights()[name], value) for name, value in tower.items())


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("model_type", "sections"),
    [
        ("gemma3", {"lora": {"targetPattern": r".*language_model.*\.(q|v)_proj", "trainModules": ["embed_tokens"]}}),
        ("qwen2_5_vl", {"training": {"freeze": [r".*\.embed_tokens\..*", r".*\.layers\.0\..*", r".*visual.*"]}}),
    ],
)
def test_chosen_weights_and_yarn_are_trained_on_images_as_stock_runs_them(tmp_path, model_type, sections):
    yarn = {"configOverrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4, ORIGINAL: 32}}}
    job = image_job(tmp_path, model_type, model=yarn, output={"merged": "lora" in sections}, **sections)
    job.train()

    exported = job.output / ("merged" if "lora" in sections else "model")
    model = load_stock(exported)
    assert "yarn" in str(model.config.get_text_config().rope_parameters)
    loss = stock_image_loss(model, stock_processor(exported), ROWS, tmp_path)
    assert loss.item() == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-4)


@pytest.mark.parametrize("lora", [{"targetPattern": r".*\.(q|v)_proj"}, {"trainModules": ["mlp"]}])
def test_a_choice_that_reaches_into_the_tower_is_refused_with_images(tmp_path, lora):
    job = image_job(tmp_path, "gemma3", lora=lora)
    with pytest.raises(JobError, match=r"vision_tower.* never trained"):
        job.planned()
    assert "never trained" in finetune("check", "-f", job.manifest).err


def test_yarn_is_refused_in_gemma_4_whose_partial_rope_it_cannot_replace(tmp_path):
    job = image_job(
        tmp_path, "gemma4", model={"configOverrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4}}}
    )
    with pytest.raises(JobError, match="the width that RoPE rotates"):
        job.planned()


def chat_tokens(monkeypatch, *arguments):
    """Those of the prompt and of the answer."""
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"What is it?")))
    written = []

    class Recording(Sampler):
        def sample(self, requests, *arguments):
            results = super().sample(requests, *arguments)
            written.extend([*requests[0].prompt.tokens.tolist(), *results[0][0].ids])
            return results

    monkeypatch.setattr("finetune_trainer.chat.Sampler", Recording)
    assert finetune("chat", *arguments).code == 0
    return written


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4_large", "idefics3", "mistral3"])
def test_chat_answers_an_image_as_stock_does(tmp_path, monkeypatch, model_type):
    job = image_job(tmp_path, model_type)
    (tmp_path / "deep.png").write_bytes(png(DEEP))
    Image.alpha_composite(Image.new("RGBA", (24, 16), "white"), Image.fromarray(RGBA)).save(tmp_path / "seen.png")

    written = chat_tokens(monkeypatch, job.base, "--image", tmp_path / "deep.png", "--max-tokens", 6)
    inputs = stock_inputs(stock_processor(job.base), {"messages": [QUESTION], "images": ["seen.png"]}, tmp_path, True)
    assert written == load_stock(job.base).generate(**inputs, max_new_tokens=6, do_sample=False)[0].tolist()


def test_the_pixel_limit_and_the_system_prompt_reach_every_export_and_the_next_stage(tmp_path, monkeypatch):
    sections = {"model": {"maxImagePixels": 300}, "dataset": {"system": "Be kind."}, "output": {"merged": True}}
    job = image_job(tmp_path, "idefics3", lora={"rank": 2}, **sections)
    job.train()
    assert finetune("export", job.output, "--to", tmp_path / "step").code == 0
    shutil.copytree(job.output / "model", tmp_path / "copy")
    second = job.variant("second", model={"uri": "copy", "maxImagePixels": None}, dataset={"system": None})
    second.train()

    for folder in (job.output / "model", job.output / "merged", tmp_path / "step", second.output / "model"):
        inputs = stock_inputs(AutoProcessor.from_pretrained(folder), ROWS[0], tmp_path)
        assert inputs["input_ids"][0].tolist() == open_prepared(job.planned()).eval[0][0].input_ids.tolist()
    merged = job.output / "merged"
    loss = stock_image_loss(load_stock(merged), AutoProcessor.from_pretrained(merged), ROWS, tmp_path)
    assert loss.item() == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-4)
    assert second.record()["dataHash"] == job.record()["dataHash"]
    assert json.loads(finetune("check", "-f", second.manifest, "-o", "json").out)["images"]["tokens"] == 3 * 4
    asked = stock_inputs(AutoProcessor.from_pretrained(merged), ROWS[0] | {"messages": [QUESTION]}, tmp_path, True)
    arguments = tmp_path / "copy", "--image", tmp_path / "cat.png", "--max-tokens", 1
    assert chat_tokens(monkeypatch, *arguments)[:-1] == asked["input_ids"][0].tolist()
    decode = AutoProcessor.from_pretrained(merged).decode
    assert decode(chat_tokens(monkeypatch, *arguments, "--system", "")).startswith("<|im_start|>user")
    assert decode(chat_tokens(monkeypatch, *arguments, "--system", "Hi")).startswith("<|im_start|>system\nHi<")


def test_a_4_bit_base_in_half_precision_takes_images(tmp_path):
    sections = {"model": {"quantization": "nf4"}, "lora": {"rank": 4}, "runtime": {"precision": "bf16"}}
    job = image_job(tmp_path, "qwen3_vl", **sections)
    job.train()

    assert job.metrics()[-1]["evalLoss"] < job.record()["evalLossBefore"]
    assert job.record()["exportChecks"]["model"]["loadedLoss"]


def test_gemma_4s_config_describes_both_embeddings_after_its_vocabulary_has_grown(tmp_path):
    model = load_stock(save_vision_model(tmp_path, "gemma4"))
    config = tuned_config((tmp_path / "config.json").read_bytes(), in_fp32=False, base_size=384, resized_vocabulary=400)
    model.resize_token_embeddings(400, mean_resizing=False)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes(config)

    assert len(load_stock(tmp_path).get_per_layer_input_embeddings().weight) == 400


def test_a_model_without_its_processors_files_is_refused_in_preparation(tmp_path):
    job = image_job(tmp_path, "idefics3")
    (job.base / "preprocessor_config.json").unlink()

    with pytest.raises(JobError, match=r"copy the model's preprocessor_config\.json"):
        job.planned()


def test_chat_writes_text_for_a_template_that_reads_only_parts(tmp_path, monkeypatch):
    base = save_vision_model(tmp_path, "idefics3")
    (base / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content[0].text }}<|im_end|>{% endfor %}")

    written = chat_tokens(monkeypatch, base, "--system", "Be kind.", "--max-tokens", 1)
    assert AutoProcessor.from_pretrained(base).decode(written[:-1]) == "Be kind.<|im_end|>What is it?<|im_end|>"
