"""examples/judge.yaml, against an OpenAI-style server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from finetune_api.manifest import load_manifest
from finetune_trainer.data.prompt_rows import PromptRow
from finetune_trainer.grading.graders import Graders
from finetune_trainer.grading.grades import Completion

EXAMPLE = Path(__file__).parents[3] / "examples/judge.yaml"


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case = json.loads(request["messages"][-1]["content"])
        reply = {case["reference"]: "Yes.", "unclear": "It depends"}.get(case["candidate"], "NO")
        status = 200
        if (self.path, self.headers["Authorization"]) != ("/v1/chat/completions", "Bearer secret"):
            status = 401
        elif not self.server.has_been_busy:
            status, self.server.has_been_busy = 429, True
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def grade(tmp_path, monkeypatch):
    config_map, _ = yaml.safe_load_all(EXAMPLE.read_text())
    (tmp_path / "judge.py").write_text(config_map["data"]["judge.py"])
    spec = load_manifest(EXAMPLE).spec
    prompt = [{"role": "user", "content": "When?"}]
    row = PromptRow(file="f", line=1, place="f", example=0, prompt_ids=[1], prompt=prompt, expected="Nine", columns={})
    server = ThreadingHTTPServer(("127.0.0.1", 0), Judge)
    server.has_been_busy = False
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def grade(key, *answers):
        values = {"JUDGE_URL": f"http://127.0.0.1:{server.server_port}/v1", "JUDGE_KEY": key}
        for variable in spec.pod.env:
            monkeypatch.setenv(variable.name, values.get(variable.name, variable.value))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with Graders(spec.graders, tmp_path) as graders:
            return graders.grade([Completion(row, text, [1]) for text in answers], step=0, total_steps=1)

    yield grade
    server.shutdown()
    server.server_close()


def test_verdicts_become_scores_and_an_unclear_one_is_a_failure(grade):
    grades = grade("secret\n", "Nine", "Ten", "unclear")

    assert [each.score for each in grades] == [1, 0, None]
    assert "the judge replied 'It depends'" in grades[2].error


def test_a_refused_key_is_a_failure_that_does_not_quote_the_key(grade):
    [result] = grade("expired-key", "Nine")

    assert "HTTP 401" in result.error
    assert "expired-key" not in result.error
