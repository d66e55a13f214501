"""Reading a model from images that other tools have built."""

import gzip
import io
import json
import random
import tarfile

import numpy as np
import pytest
from safetensors.numpy import save
from upath import UPath

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.registry.manifests import IMAGE_MANIFEST, MANIFEST_TYPES, PLAIN_LAYER, Descriptor, digest_of
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.data.sources import image_layers
from finetune_trainer.data.sources.image import ModelImage
from finetune_trainer.data.sources.model import peek_model
from finetune_trainer.publishing.targets import publish
from support.registry import docker_config
from support.registry_fronts import dropping_proxy
from support.results import finished_output, model_files, refusal

INDEX = MANIFEST_TYPES[1]


def archive(entries):
    """An entry is a file's content, or the type and the target of anything else."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (entry.type, entry.linkname), content = content, b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


@pytest.fixture
def build(registry, tmp_path):
    """Has skopeo push an image, or an index with an image for each architecture, from a folder in OCI's layout."""
    folder = tmp_path / "layout"
    (folder / "blobs/sha256").mkdir(parents=True)

    def blob(content, media_type):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / "blobs" / digest_of(content).replace(":", "/")).write_bytes(content)
        return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}

    def image(layers, architecture):
        platform, tars = {"os": "linux", "architecture": architecture}, [archive(layer) for layer in layers]
        config = platform | {"rootfs": {"type": "layers", "diff_ids": list(map(digest_of, tars))}}
        blobs = [blob(gzip.compress(tar), f"{PLAIN_LAYER}+gzip") for tar in tars]
        parts = {"config": blob(config, "application/vnd.oci.image.config.v1+json"), "layers": blobs}
        return blob({"schemaVersion": 2, "mediaType": IMAGE_MANIFEST} | parts, IMAGE_MANIFEST) | {"platform": platform}

    def push(*layers, options=(), **architectures):
        images = [image(own, architecture) for architecture, own in architectures.items()]
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": images}
        top = blob(index, INDEX) if images else image(layers, "amd64")
        (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        uri = f"{registry.new_repository()}:v1"
        registry.skopeo("copy", "--all", *options, f"oci:{folder}", uri)
        return uri

    return push


def pulled(uri, cache):
    folder = ModelImage(uri, "main").fetch(UPath(cache), weights=True)
    names = (path.removeprefix(f"{folder.path}/") for path in folder.fs.find(folder.path))
    return {name: (folder / name).read_bytes() for name in names if name != ".complete"}


@pytest.mark.parametrize(
    "options", [(), ("--format=v2s2",), ("--dest-compress-format=zstd", "--dest-force-compress-format")]
)
def test_the_layers_are_applied_as_a_container_runtime_would(build, tmp_path, options):
    system = {"bin/sh": (tarfile.SYMTYPE, "/bin/busybox"), "dev/null": (tarfile.CHRTYPE, ""), "models2/a": b"a"}
    lower = {"./models/config.json": b"old", "models/gone": b"a", "models/was-folder/a": b"a", "models/sub/old": b"a"}
    upper = {
        "models/sub/new": b"new",
        "models/sub/.wh..wh..opq": b"",
        "models/.wh.gone": b"",
        "models/was-folder": b"file",
        "/models/config.json": b"{}",
        "models/.blobs/1": b"linked",
        "models/soft": (tarfile.SYMTYPE, ".blobs/1"),
        "models/hard": (tarfile.LNKTYPE, "models/sub/new"),
    }
    uri = build(system, {"models/first": b"a"}, {".wh.models": b""}, lower, upper, options=options)

    expected = {"config.json": b"{}", "sub/new": b"new", "was-folder": b"file", "soft": b"linked", "hard": b"new"}
    assert pulled(uri, tmp_path / "cache") == expected


def test_an_index_gives_the_same_files_on_every_machine(build, tmp_path):
    uri = build(arm64=[{"models/a": b"arm"}], amd64=[{"models/a": b"amd"}])

    assert pulled(uri, tmp_path / "cache") == {"a": b"amd"}


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"models/../../escaped": b"a"}, "not a path inside the image"),
        ({"models/config.json": (tarfile.SYMTYPE, "/etc/hostname")}, "is a link to something other"),
        ({"models/config.json": (tarfile.LNKTYPE, "../escaped")}, "is a link to something other"),
        ({"models/a": (tarfile.SYMTYPE, "b"), "models/b": (tarfile.SYMTYPE, "a")}, "is a link to something other"),
        ({"models/up": (tarfile.SYMTYPE, "../../../.."), "models/up/escaped": b"a"}, "both a file and a folder"),
        ({"models": (tarfile.SYMTYPE, "/etc")}, "a link or a special file"),
        ({"models/pipe": (tarfile.FIFOTYPE, "")}, "a link or a special file"),
        ({"data/config.json": b"{}"}, "no files under /models"),
        ({f"models/{index}": b"" for index in range(6)}, "more than 4 files"),
    ],
)
def test_an_unsafe_or_empty_image_is_refused_and_leaves_nothing(build, tmp_path, monkeypatch, layer, words):
    monkeypatch.setattr(image_layers, "MAX_FILES", 4)

    assert words in refusal(pulled, build(layer), tmp_path / "cache")
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".lock"] == []
    assert list(tmp_path.rglob("escaped")) == []


def test_an_artifact_and_a_layer_that_unpacks_without_bound_are_refused(tmp_path):
    entry = tarfile.TarInfo("models/zeros")
    entry.size = 2**40

    def read(content, media_type=PLAIN_LAYER):
        layer = Descriptor(media_type=media_type, digest=digest_of(content), size=len(content))
        image_layers.is_compressed(layer)
        image_layers.read_layer(iter([content]), layer, tmp_path, weights=True)

    assert "unpacks to more than 100 times" in refusal(read, entry.tobuf())
    assert "is not a tar archive" in refusal(read, b"raw weights" * 100)
    assert "is an artifact" in refusal(read, b"raw weights", "application/vnd.cncf.model.weight.v1.raw")


def test_a_layer_or_a_manifest_that_differs_from_its_digest_is_refused(registry, tmp_path):
    files, uri = model_files(seed=random.random()), f"{registry.new_repository()}:v1"
    published = publish(finished_output(tmp_path / "output", files), uri, overwrite=False, if_worse=False)
    weights = registry.blob_file(max(registry.manifest(uri)["layers"], key=lambda layer: layer["size"])["digest"])
    manifest = registry.blob_file(published.digest)

    weights.write_bytes(weights.read_bytes().replace(files["model.safetensors"], bytes(3000)))
    assert "does not match its digest" in refusal(pulled, uri, tmp_path / "cache")
    manifest.write_bytes(manifest.read_bytes().replace(b"owner/base", b"owner/else"))
    assert "does not have the digest" in refusal(pulled, f"{uri}@{published.digest}", tmp_path / "cache")


def test_a_missing_tag_and_a_missing_login_are_named(registry, tmp_path, monkeypatch):
    uri = f"{registry.new_repository()}:v1"

    assert refusal(pulled, uri, tmp_path).startswith("ModelNotFound: the registry has no v1")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert "spec.registrySecret" in refusal(pulled, uri, tmp_path)


def test_a_dropped_download_is_retried_and_planning_downloads_only_headers(registry, tmp_path, monkeypatch, s3):
    files = model_files() | {"model.safetensors": save({"weight": np.ones((2**12, 2**11), np.float32)})}
    uri = f"{registry.new_repository()}:v1"
    publish(finished_output(tmp_path / "output", files), uri, overwrite=False, if_worse=False)
    with dropping_proxy(registry) as proxy:
        uri = uri.replace(registry.host, proxy.host)
        (tmp_path / "config.json").write_text(docker_config(proxy.host))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))

        assert peek_model(ModelSpec(uri=uri), {}).tensors["weight"].shape == [2**12, 2**11]
        assert proxy.carried < len(files["model.safetensors"]) / 2

        proxy.drops = [2**20, 2**22]
        assert pulled(uri, resolve_mounted(s3, {}, {})) == files
        assert proxy.drops == []
