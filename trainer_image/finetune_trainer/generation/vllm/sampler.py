"""Samples with one vLLM process for each rank. It shares the rank's GPU, and sleeps while the rank trains."""

import math
import os
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import torch

from finetune_api.plan import Plan
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.liveness import POLL_SECONDS
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.signals import Interrupted, SharedSignals
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.generation.policy import PolicySampler, Sampled, SamplerFailed
from finetune_trainer.generation.requests import Request
from finetune_trainer.generation.vllm.server import BASE_MODEL, VllmServer
from finetune_trainer.generation.vllm.weights import WeightFiles
from finetune_trainer.output.export.serving import VLLM_LORA_RANKS

_VERSION_PREFIX = "step-"
_VISIBLE_DEVICES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class VllmSettings:
    executable: str
    model_dir: Path
    runs_remote_code: bool
    lora_rank: int | None
    max_length: int
    stop_ids: Collection[int]
    plan: Plan
    device: torch.device
    config: bytes | None = None
    """The config.json to use in place of the model's own."""

    @property
    def sleeps(self) -> bool:
        """vLLM has no sleep mode on a CPU."""
        return self.device.type != "cpu"

    def options(self) -> list[str]:
        dtype = str(DTYPES[self.plan.base_precision]).removeprefix("torch.")
        options = ["--dtype", dtype, "--max-model-len", str(self.max_length), "--language-model-only"]
        options += ["--trust-remote-code"] if self.runs_remote_code else []
        if self.lora_rank:
            rank = min((own for own in VLLM_LORA_RANKS if own >= self.lora_rank), default=self.lora_rank)
            options += ["--enable-lora", "--max-lora-rank", str(rank)]
        if self.device.type == "cpu":
            return [*options, "--enforce-eager"]
        fraction = self._memory_bytes / torch.cuda.get_device_properties(self.device).total_memory
        return [*options, "--enable-sleep-mode", "--gpu-memory-utilization", f"{fraction:.3f}"]

    def environment(self) -> dict[str, str]:
        if self.device.type == "cpu":
            # Each process would otherwise bind its threads to all of the node's cores.
            gib = math.ceil(self._memory_bytes / 2**30)
            threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(torch.get_num_threads())}
            return {"VLLM_CPU_KVCACHE_SPACE": str(gib), **threads}
        names = _VISIBLE_DEVICES if self.plan.vendor == "amd" else _VISIBLE_DEVICES[1:]
        visible = next(filter(None, map(os.environ.get, names)), None)
        return dict.fromkeys(names, visible.split(",")[self.device.index] if visible else str(self.device.index))

    @property
    def _memory_bytes(self) -> int:
        assert self.plan.sampling is not None
        assert self.plan.sampling.vllm_bytes is not None
        return self.plan.sampling.vllm_bytes


class VllmSampler(PolicySampler):
    name = "vllm"

    def __init__(self, settings: VllmSettings, weights: WeightFiles, peers: Axis, signals: SharedSignals) -> None:
        """Collective. Starts the process without waiting for it. The caller must call `close`."""
        super().__init__(peers, signals)
        self._settings = settings
        self._weights = weights
        self._scratch = tempfile.TemporaryDirectory(prefix="finetune-vllm-")
        own_folder = Path(self._scratch.name, "weights")
        own_folder.mkdir()
        first_of_node = peers.rank - peers.rank % settings.plan.processes_per_node
        self._folder = peers.all_gather(own_folder)[first_of_node]
        self._writes_weights = peers.rank == first_of_node
        self._adapter: str | None = None
        self._has_started = False
        self._free_cached_memory()
        options = settings.options()
        if settings.config:
            config_folder = Path(self._scratch.name, "config")
            config_folder.mkdir()
            (config_folder / CONFIG).write_bytes(settings.config)
            options += ["--hf-config-path", str(config_folder)]
        self._server = VllmServer(
            settings.executable, settings.model_dir, options, settings.environment(), own_folder.parent
        )

    def close(self) -> None:
        self._server.stop()
        self._scratch.cleanup()

    def _sample_own(
        self, requests: Sequence[Request], temperature: float, updates: int, raise_if_signalled: Callable[[], None]
    ) -> Sampled | Interrupted | SamplerFailed:
        # vLLM measures the GPU's free memory as it starts, so this rank must allocate nothing until then.
        failure = None if self._has_started else self._start()
        self._weights.write(self._folder if self._writes_weights else None)
        self._peers.barrier()
        if failure:
            return failure
        self._free_cached_memory()
        # Any call may take long or hang, and this thread must stay free to notice a signal.
        with ThreadPoolExecutor(1, "vllm-calls") as thread:
            running = thread.submit(self._load_and_sample, requests, temperature, updates)
            try:
                while wait([running], POLL_SECONDS).not_done:
                    raise_if_signalled()
                return running.result()
            except (Interrupted, SamplerFailed) as error:
                self._server.stop()  # This ends the calls, and the checkpoint that is saved next may need its memory.
                return error

    def _load_and_sample(self, requests: Sequence[Request], temperature: float, updates: int) -> Sampled:
        settings, server = self._settings, self._server
        model = self._load(f"{_VERSION_PREFIX}{updates}")
        replies = server.complete(model, requests, temperature, settings.stop_ids)
        versions = [name for name, _ in replies] or [model] if settings.lora_rank else [server.weights_version()]
        self._sleep()
        steps = [version.removeprefix(_VERSION_PREFIX) for version in versions]
        return Sampled([answers for _, answers in replies], min(0 if own == BASE_MODEL else int(own) for own in steps))

    def _start(self) -> SamplerFailed | None:
        self._has_started = True
        try:
            self._server.wait_until_ready()
            self._sleep()
        except SamplerFailed as failure:
            return failure
        return None

    def _load(self, version: str) -> str:
        """Wakes vLLM with the new weights, and returns the model's name for requests."""
        server = self._server
        if self._settings.sleeps:
            server.wake_up("weights")
        if self._settings.lora_rank:
            server.replace_adapter(self._adapter, version, self._folder)
            self._adapter = version
        else:
            server.replace_weights(version, self._folder)
        if self._settings.sleeps:
            server.wake_up("kv_cache")  # This comes last, because loading needs memory of its own.
        return self._adapter or BASE_MODEL

    def _sleep(self) -> None:
        if self._settings.sleeps:
            self._server.sleep(discards_weights=not self._settings.lora_rank)

    def _free_cached_memory(self) -> None:
        if self._settings.sleeps:
            torch.cuda.empty_cache()
