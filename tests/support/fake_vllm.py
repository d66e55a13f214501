"""A small server on stock transformers that takes the part of `vllm serve` that the trainer uses.

Its defaults are vLLM's, so a missing option gives the same wrong results. FAKE_VLLM_FAULT plants a fault.
"""

import argparse
import json
import os
import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

FAULT = os.environ.get("FAKE_VLLM_FAULT")


def install(folder, monkeypatch, fault=""):
    """Puts this server on the PATH as `vllm`. Each process lists its id and its calls in `folder`."""
    program = folder / "bin/vllm"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{__file__}" --calls "{folder}/calls-$$" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_VLLM_FAULT", fault)


class Refused(Exception):
    pass


class Engine:
    def __init__(self, options):
        self.options, self.version, self.asleep, self.adapters = options, "default", set(), {}
        self.model = self._load_base()

    def _load_base(self):
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(self.options.hf_config_path or self.options.model)
        return AutoModelForCausalLM.from_pretrained(self.options.model, config=config, dtype=self.options.dtype)

    def handle(self, path, body):
        if path != "/health" and not path.startswith("/v1/") and not os.environ.get("VLLM_SERVER_DEV_MODE"):
            raise Refused("Not Found")
        if path.startswith("/v1/") and os.environ.get("VLLM_API_KEY"):
            raise Refused("Unauthorized")
        return getattr(self, path.rpartition("/")[2])(**body) or {}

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
        self.adapters[lora_name] = model if FAULT == "ignores weights" else PeftModel.from_pretrained(model, lora_path)

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def collective_rpc(self, method, kwargs):
        from safetensors.torch import load_file

        assert (method, "weights" in self.asleep) == ("reload_weights", False)
        if FAULT == "stale from step 2" and self.version == "step-0":
            return
        for file in Path(kwargs["weights_path"]).glob("*.safetensors"):
            tensors = {n: t for n, t in load_file(file).items() if FAULT != "keeps its embedding" or "embed" not in n}
            self.model.load_state_dict(tensors, strict=False)

    def reset_prefix_cache(self):
        return {"success": True}

    def update_weight_version(self, new_version):
        if FAULT == "dies in step 2" and new_version == "step-1":
            print("RuntimeError: the engine has died", flush=True)
            os._exit(3)
        if FAULT == "runs out of memory in step 2" and new_version == "step-1":
            print("RuntimeError: GPU driver error 2: out of memory", flush=True)
            os._exit(1)
        if FAULT == "hangs in step 2" and new_version == "step-1":
            Path(self.options.calls).with_name("hanging").touch()
            threading.Event().wait()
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
        is_raw = self.options.logprobs_mode != "processed_logprobs" or FAULT == "raw logprobs"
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


def main():
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--calls", "--uds", "--served-model-name", "--dtype", "--logprobs-mode"):
        parser.add_argument(name)
    parser.add_argument("--hf-config-path")
    parser.add_argument("--generation-config", required=True, choices=["vllm"])
    for name in ("--max-model-len", "--max-lora-rank"):
        parser.add_argument(name, type=int)
    switches = "enable-lora enforce-eager skip-tokenizer-init language-model-only disable-uvicorn-access-log"
    for name in switches.split():
        parser.add_argument(f"--{name}", action="store_true")
    options = parser.parse_args()
    calls = Path(options.calls).open("w", buffering=1)  # noqa: SIM115
    assert "RANK" not in os.environ
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    if FAULT == "does not start":
        sys.exit("ValueError: Model architectures ['Tiny'] are not supported for now.")
    engine, lock = Engine(options), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            address, content = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                with lock:
                    print(self.path, file=calls)
                    reply = engine.handle(address.path, dict(parse_qsl(address.query)) | json.loads(content or "{}"))
                self.send_response(200)
            except Refused as refusal:
                reply = {"error": {"message": str(refusal)}}
                self.send_response(400)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    socketserver.ThreadingUnixStreamServer(options.uds, Handler).serve_forever()


if __name__ == "__main__":
    main()
