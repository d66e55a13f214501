"""The time and the peak memory of `finetune push`, and of pulling the image again, by the size of the weights."""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from finetune_trainer.output.files import Digest
from finetune_trainer.output.record import read_record
from support.registry import running_registry
from support.results import finished_output

MIB = 2**20
PULL = (
    "import sys; from finetune_trainer.data.sources.image import ModelImage, user_image_cache;"
    "ModelImage(sys.argv[1], 'main').fetch(user_image_cache(), weights=True)"
)
# A child's ru_maxrss starts at its parent's size, so each process reports its own high-water mark.
REPORT = (
    "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]));"
)


def output_of(folder: Path, mebibytes: int) -> Path:
    output, digest = finished_output(folder), hashlib.sha256()
    with (output / "model/model.safetensors").open("wb") as weights:
        for _ in range(mebibytes):
            weights.write(chunk := os.urandom(MIB))
            digest.update(chunk)
    record = read_record(output)
    record.export["model/model.safetensors"] = Digest(size=mebibytes * MIB, sha256=digest.hexdigest())
    (output / "run.json").write_bytes(record.to_bytes())
    return folder


def measure(code: str, *arguments: object) -> str:
    started = time.monotonic()
    done = subprocess.run([sys.executable, "-c", REPORT + code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return f"{time.monotonic() - started:.1f} s, {int(done.stdout.split()[-1]) / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, nargs="+", default=[16, 2048])
    for size in parser.parse_args().mebibytes:
        with tempfile.TemporaryDirectory() as scratch, running_registry(Path(scratch, "registry")) as registry:
            os.environ.update(DOCKER_CONFIG=str(registry.folder / "docker"), HF_ASSETS_CACHE=f"{scratch}/assets")
            output, target = output_of(Path(scratch, "output"), size), f"{registry.new_repository()}:v1"
            pushed = measure("from finetune_cli.main import main; main()", "push", output, target)
            print(f"{size:,} MiB of weights: push {pushed}; pull {measure(PULL, target)}")


if __name__ == "__main__":
    main()
