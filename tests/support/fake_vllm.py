"""A small server on stock transformers that takes the part of `vllm serve` that the trainer uses.

Its defaults are vLLM's, so a missing option gives the same wrong results. FAKE_VLLM_FAULT plants a fault. The models
of all servers are in one process that is forked from the tests, so that no server has to import transformers.
"""

import argparse
import json
import multiprocessing
import os
import socketserver
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler
from multiprocessing.managers import BaseManager
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit


def install(folder, monkeypatch, fault=""):
    """Puts this server on the PATH as `vllm`. Each process lists its id and its calls in `folder`."""
    program = folder / "bin/vllm"
    program.parent.mkdir()
    own = f'--engines "{_engines().address}" --calls "{folder}/calls-$$"'
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{__file__}" {own} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_VLLM_FAULT", fault)


class Engines(BaseManager):
    pass


@cache
def _engines():
    from support.ranks import settle_after_fork

    engines = Engines(authkey=b"tests", ctx=multiprocessing.get_context("fork"))
    engines.start(settle_after_fork)
    return engines


class Refused(Exception):
    pass


class Engine:
    _lock = threading.Lock()
    """transformers changes global state while it loads a model."""

    def __init__(self, options):
        self.options, self.version, self.asleep, self.adapters = options, "default", set(), {}
        self.fault = options.fault
        with self._lock:
            self.model = self._load_base()

    def _load_base(self):
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(self.options.hf_config_path or self.options.model)
        return AutoModelForCausalLM.from_pretrained(self.options.model, config=config, dtype=self.options.dtype)

    def handle(self, path, body):
        """Returns the status and the reply."""
        try:
            if path != "/health" and not path.startswith("/v1/") and not self.options.dev_mode:
                raise Refused("Not Found")
            if path.startswith("/v1/") and self.options.api_key:
                raise Refused("Unauthorized")
            with self._lock:
                return 200, getattr(self, path.rpartition("/")[2])(**body) or {}
        except Refused as refusal:
            return 400, {"error": {"message": str(refusal)}}

    def health(self):
        pass

    def sleep(self, level):
        self.asleep = {"weights", "kv_cache"}
        for parameter in self.model.parameters() if level == "2" else ():
            parameter.data.zero_()

    def wake_up(self, tags):
        self.asleep.remove(tags)

    def load_lora_adapter(self, lora_name, lora_path):
        from peft import PeftModel

        rank = json.loads(Path(lora_path, "adapter_config.json").read_text())["r"]
        if not self.options.enable_lora or rank > self.options.max_lora_rank or "weights" in self.asleep:
            raise Refused("the adapter cannot be loaded")
        model = self._load_base()
        self.adapters[lora_name] = (
            model if self.fault == "ignores weights" else PeftModel.from_pretrained(model, lora_path)
        )

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def collective_rpc(self, method, kwargs):
        from safetensors.torch import load_file

        assert (method, "weights" in self.asleep) == ("reload_weights", False)
        if self.fault == "stale from step 2" and self.version == "step-0":
            return
        for file in Path(kwargs["weights_path"]).glob("*.safetensors"):
            tensors = {
                n: t for n, t in load_file(file).items() if self.fault != "keeps its embedding" or "embed" not in n
            }
            self.model.load_state_dict(tensors, strict=False)

    def reset_prefix_cache(self):
        return {"success": True}

    def update_weight_version(self, new_version):
        self.version = new_version

    def weight_info(self):
        return {"weight_version": self.version}

    def completions(self, model, prompt, n, seed, temperature, max_tokens, stop_token_ids, **options):
        import torch

        if self.asleep or not -(2**63) <= seed < 2**63 - n or len(prompt) + max_tokens > self.options.max_model_len:
            raise Refused("the request is invalid")
        assert options == {"ignore_eos": True, "logprobs": 0, "return_token_ids": True} | {
            "return_tokens_as_token_ids": self.options.skip_tokenizer_init
        }
        network = self.model if model == self.options.served_model_name else self.adapters[model]
        is_raw = self.options.logprobs_mode != "processed_logprobs" or self.fault == "raw logprobs"
        choices = []
        for index in range(n):
            generator, ids, logprobs = torch.Generator().manual_seed(seed + index), [], []
            while len(ids) < max_tokens and not (ids and ids[-1] in stop_token_ids):
                with torch.no_grad():
                    logits = network(input_ids=torch.tensor([prompt + ids])).logits[0, -1].float()
                ids.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
                logprobs.append(float((logits if is_raw else logits / temperature).log_softmax(0)[ids[-1]]))
            ending = "stop" if ids[-1] in stop_token_ids else "length"
            choices.append(
                {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": ending}
            )
        return {"model": model, "choices": choices[::-1]}


Engines.register("Engine", Engine)


def _fail_in_step_2(options):
    if options.fault == "dies in step 2":
        print("RuntimeError: the engine has died", flush=True)
        os._exit(3)
    if options.fault == "runs out of memory in step 2":
        print("RuntimeError: GPU driver error 2: out of memory", flush=True)
        os._exit(1)
    if options.fault == "hangs in step 2":
        Path(options.calls).with_name("hanging").touch()
        threading.Event().wait()


def main():
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--calls", "--uds", "--served-model-name", "--dtype", "--logprobs-mode"):
        parser.add_argument(name)
    parser.add_argument("--hf-config-path")
    parser.add_argument("--engines")
    parser.add_argument("--generation-config", required=True, choices=["vllm"])
    for name in ("--max-model-len", "--max-lora-rank"):
        parser.add_argument(name, type=int)
    switches = "enable-lora enforce-eager skip-tokenizer-init language-model-only disable-uvicorn-access-log"
    for name in switches.split():
        parser.add_argument(f"--{name}", action="store_true")
    options = parser.parse_args()
    options.fault = os.environ.get("FAKE_VLLM_FAULT")
    options.dev_mode, options.api_key = os.environ.get("VLLM_SERVER_DEV_MODE"), os.environ.get("VLLM_API_KEY")
    calls = Path(options.calls).open("w", buffering=1)  # noqa: SIM115
    assert "RANK" not in os.environ
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    if options.fault == "does not start":
        sys.exit("ValueError: Model architectures ['Tiny'] are not supported for now.")
    engines = Engines(options.engines, authkey=b"tests")
    engines.connect()
    engine, lock = engines.Engine(options), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            address, content = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = dict(parse_qsl(address.query)) | json.loads(content or "{}")
            with lock:
                print(self.path, file=calls)
                if body.get("new_version") == "step-1":
                    _fail_in_step_2(options)
                status, reply = engine.handle(address.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    socketserver.ThreadingUnixStreamServer(options.uds, Handler).serve_forever()


if __name__ == "__main__":
    main()
