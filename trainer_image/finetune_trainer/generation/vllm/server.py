"""One `vllm serve` process on this rank's GPU, and the calls that it takes.

It listens on a Unix socket in a private folder, because the routes that change its weights have no authentication.
"""

import logging
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import httpx2

from finetune_api.printable import printable
from finetune_trainer.base.child_process import ChildProcess, environment_without_rank
from finetune_trainer.base.liveness import POLL_SECONDS, report_alive
from finetune_trainer.generation.policy import SamplerFailed
from finetune_trainer.generation.requests import Answer, Request

log = logging.getLogger(__name__)

BASE_MODEL = "base"
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_API_KEY": "",  # The pod may have one for a grader's judge, and this server would then demand it.
    # Even a single worker opens a process group, which must not listen on the pod's address.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# By default, vLLM takes top-k and the like from the model's folder, and its log-probabilities ignore the temperature.
_OPTIONS = ("--generation-config", "vllm", "--logprobs-mode", "processed_logprobs", "--skip-tokenizer-init")
_MAX_OPEN_REQUESTS = 256
_START_POLL_SECONDS, _PROGRESS_SECONDS = 0.2, 20
_GENERATED_TOKENS = re.compile(r"^vllm:generation_tokens_total\b.*", re.MULTILINE)
_ERROR_LINE = re.compile(r"\w*(?:Error|Exception|error): .*")
_LOGGED_BYTES = 20_000


class VllmServer:
    """Every call raises SamplerFailed if vLLM has died or refuses it. If it hangs, the watchdog ends the attempt."""

    def __init__(
        self, executable: str, model: Path, options: Sequence[str], environment: Mapping[str, str], folder: Path
    ) -> None:
        socket, self._log = folder / "vllm.sock", folder / "vllm.log"
        # Through `env`, a program that cannot be run fails like one that exits, and says why in its log.
        command = [
            "/usr/bin/env",
            executable,
            "serve",
            str(model),
            "--uds",
            str(socket),
            "--served-model-name",
            BASE_MODEL,
        ]
        with self._log.open("wb") as stream:
            self._process = ChildProcess(
                [*command, *_OPTIONS, "--disable-uvicorn-access-log", *options],
                {**environment_without_rank(), **environment, **_ENVIRONMENT},
                scratch=folder,
                stdout=stream,
                stderr=stream,
            )
        transport = httpx2.HTTPTransport(uds=str(socket), limits=httpx2.Limits(max_keepalive_connections=0))
        self._client = httpx2.Client(transport=transport, base_url="http://vllm", timeout=None, trust_env=False)
        self._threads = ThreadPoolExecutor(_MAX_OPEN_REQUESTS, "vllm")
        self._is_stopped = self._has_failed = False

    def wait_until_ready(self) -> None:
        """Compiling and capturing CUDA graphs can take minutes, so new lines in its log count as progress."""
        logged = 0
        while not self._is_ready():
            if self._process.exit_status is not None:
                raise self._failure("did not start")
            if (size := self._log.stat().st_size) > logged:
                logged = size
                report_alive()
            time.sleep(_START_POLL_SECONDS)

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self._process.kill()
            self._threads.shutdown(cancel_futures=True)
            self._client.close()

    def sleep(self, *, discards_weights: bool) -> None:
        """Frees its GPU memory. Weights that are not discarded wait in host memory."""
        self._call("POST", "/sleep", params={"level": 2 if discards_weights else 1})

    def wake_up(self, part: str) -> None:
        self._call("POST", "/wake_up", params={"tags": part})

    def replace_adapter(self, old_name: str | None, name: str, folder: Path) -> None:
        """Each version needs a new name, because the prefix cache is keyed by it."""
        if old_name:
            self._call("POST", "/v1/unload_lora_adapter", json={"lora_name": old_name})
        self._call("POST", "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})

    def replace_weights(self, version: str, folder: Path) -> None:
        self._call(
            "POST", "/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        )
        if not self._call("POST", "/reset_prefix_cache").json()["success"]:
            raise SamplerFailed("vLLM could not empty its prefix cache, which holds results of the old weights")
        self._call("POST", "/update_weight_version", json={"new_version": version})

    def weights_version(self) -> str:
        return str(self._call("GET", "/weight_info").json()["weight_version"])

    def complete(
        self, model: str, requests: Sequence[Request], temperature: float, stop_ids: Collection[int]
    ) -> list[tuple[str, list[Answer]]]:
        """Returns the answers to each request, with the name of the model or adapter that vLLM used for them."""
        running = [self._threads.submit(self._complete, model, own, temperature, stop_ids) for own in requests]
        generated, checked_at = None, time.monotonic()
        while True:
            done, waiting = wait(running, POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not waiting:
                return [future.result() for future in running]
            if time.monotonic() - checked_at > _PROGRESS_SECONDS:
                before, generated = generated, _GENERATED_TOKENS.findall(self._call("GET", "/metrics").text)
                checked_at = time.monotonic()
                if generated != before:
                    report_alive()

    def _complete(
        self, model: str, request: Request, temperature: float, stop_ids: Collection[int]
    ) -> tuple[str, list[Answer]]:
        body = {
            "model": model,
            "prompt": request.prompt.tokens.tolist(),
            "n": len(request.seeds),
            "seed": request.seeds[0] >> 2,  # Answer i gets this seed plus i, which must fit in a signed 64-bit integer.
            "temperature": temperature,
            "max_tokens": request.max_new_tokens,
            "stop_token_ids": sorted(stop_ids),
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        reply = self._call("POST", "/v1/completions", json=body).json()
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        if [own["finish_reason"] in ("stop", "length") for own in choices] != [True] * len(request.seeds):
            raise self._failure("did not finish all answers")
        report_alive()
        return reply["model"], [
            Answer(own["token_ids"], own["logprobs"]["token_logprobs"], is_complete=own["token_ids"][-1] in stop_ids)
            for own in choices
        ]

    def _is_ready(self) -> bool:
        try:
            return self._client.get("/health", timeout=POLL_SECONDS).is_success
        except httpx2.TransportError:
            return False

    def _call(self, method: str, path: str, **content: Any) -> httpx2.Response:
        try:
            reply = self._client.request(method, path, **content)
        except httpx2.TransportError as error:
            raise self._failure(f"was lost during {path}") from error
        if reply.is_server_error:
            raise self._failure(f"failed in {path} ({reply.text[:200]})")
        if not reply.is_success:
            raise SamplerFailed(printable(f"vLLM refused {path}: {reply.text[:300]}"))
        return reply

    def _failure(self, what: str) -> SamplerFailed:
        """Returns an error that quotes the first error at the end of vLLM's log, since later ones follow from it."""
        with self._log.open("rb") as stream:
            stream.seek(max(0, os.fstat(stream.fileno()).st_size - _LOGGED_BYTES))
            tail = printable(stream.read().decode(errors="replace"))
        status, cause = self._process.exit_status, _ERROR_LINE.search(tail)
        exited = "" if status is None else f", and exited with status {status}"
        if not (self._is_stopped or self._has_failed):
            self._has_failed = True  # All open requests fail together, and one copy of the log is enough.
            log.warning("The end of vLLM's log:\n%s", tail)
        return SamplerFailed(f"vLLM {what}{exited}" + (f": {cause[0][:300]}" if cause else ""))
