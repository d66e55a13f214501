"""What all commands share: start-up, completion and how progress is shown."""

import io
import json
import os
import socket
import subprocess
import sys
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

from finetune_cli import completion
from finetune_cli.cluster.display import Display, sparkline
from finetune_cli.cluster.logs import print_log
from finetune_cli.cluster.watch import follow
from finetune_cli.options import Format
from finetune_cli.output import RunFailed
from finetune_client import Job
from support.commands import finetune


class Terminal(io.StringIO):
    def isatty(self):
        return True


def running(step, loss, message=""):
    progress = {"step": step, "totalSteps": 10, "loss": loss}
    summary = {"gpus": "2xH100", "step": f"{step}/10", "timeLeft": "5s"}
    status = {"phase": "Running", "message": message, "progress": progress, "summary": summary}
    return {"metadata": {"name": "job"}, "status": status}


def test_help_imports_no_heavy_package():
    command = [sys.executable, "-X", "importtime", "-m", "finetune_cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"pydantic", "kubernetes", "torch", "huggingface_hub", "numpy"}


@pytest.mark.parametrize("flags", [("--kubeconfig", "absent"), ("-n", "team", "--kubeconfig=absent")])
def test_connection_flags_may_come_before_the_command(flags):
    result = finetune(*flags, "suspend", "job")
    assert (result.code, result.err) == (2, "error: no cluster is configured: absent does not exist\n")


@pytest.mark.parametrize("content", ["", "just text", "a: [", "contexts: []\ncurrent-context: gone"])
def test_a_broken_kubeconfig_is_a_message(tmp_path, content):
    (tmp_path / "config").write_text(content)
    result = finetune("watch", "job", "--kubeconfig", tmp_path / "config")
    assert result.code == 2
    assert "cannot use the kubeconfig" in result.err


def test_an_api_server_that_does_not_answer_exits_1(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        context = {"name": "test", "context": {"cluster": "test"}}
        clusters = [{"name": "test", "cluster": {"server": server}}]
        (tmp_path / "config").write_text(
            json.dumps({"current-context": "test", "contexts": [context], "clusters": clusters})
        )
        result = finetune("suspend", "job", "--kubeconfig", tmp_path / "config")

    assert (result.code, result.err.startswith(f"error: cannot reach {server}: ")) == (1, True)


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (["su"], "submit suspend :4"),
        (["plan", "--no"], "--nodes :4"),
        (["plan", "-f", ""], ":0"),
        (["-n", "team", "plan", "--no"], "--nodes :4"),
        (["-n", "team", "su"], "submit suspend :4"),
    ],
)
def test_kubectl_gets_completions(words, answer, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    completion.main(words)
    assert capsys.readouterr().out.split() == answer.split()


@pytest.mark.parametrize("program", ["finetune", "kubectl-finetune"])
def test_installed_completion_works_and_leaves_kubectls_alone(program, tmp_path):
    folder = Path(sys.executable).parent
    script = f"""{program} --install-completion >/dev/null; source ~/.bashrc; complete -p
        COMP_WORDS=(finetune su) COMP_CWORD=1; _finetune_completion finetune; echo "${{COMPREPLY[*]}}" """
    environment = {"HOME": str(tmp_path), "PATH": f"{folder}{os.pathsep}{os.defpath}"}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["complete -o default -F _finetune_completion finetune", "submit suspend"]


@pytest.mark.parametrize(("values", "bars"), [([], ""), ([2.0], "▁"), ([7, 0, 3], "█▁▄"), ([7, 7, 2, 4, 0, 0], "█▄▁")])
def test_a_sparkline_spans_the_range_of_its_values(values, bars):
    assert sparkline(values, width=3) == bars


def test_a_pipe_gets_one_plain_line_for_each_change():
    pipe = io.StringIO()
    with Display(pipe) as display:
        for job in (running(1, 2.0), running(1, 2.0), running(2, 1.5)):
            display.show(job)
        display.note("[red]from a pod\x1b[2J")
    assert pipe.getvalue().splitlines() == [
        "Running  step 1/10  loss 2.0000  5s left",
        "Running  step 2/10  loss 1.5000  5s left",
        "[red]from a pod?[2J",
    ]


def test_a_held_out_loss_before_the_first_step_is_not_called_the_loss():
    job, pipe = running(0, None), io.StringIO()
    job["status"]["progress"] = {"step": 0, "totalSteps": 10, "evalLoss": 4.0}
    Display(pipe).show(job)
    assert pipe.getvalue() == "Running  step 0/10  held-out 4.0000  5s left\n"


def test_an_objectives_metrics_are_shown_by_name_beside_their_held_out_values():
    job, pipe = running(1, 2.0), io.StringIO()
    held_out = {"evalToyAccuracy": 0.5, "evalTokenAccuracy": 0.1}
    job["status"]["progress"] |= {"metrics": {"toyAccuracy": 0.75, "gap": 2}, "evalMetrics": held_out}
    Display(pipe).show(job)
    assert "loss 2.0000  toy accuracy 75.0%  held-out 50.0%  gap 2.0000  5s left" in pipe.getvalue()


def test_a_classifiers_accuracy_and_macro_f1_are_shown():
    job, pipe = running(1, 2.0), io.StringIO()
    held_out = {"evalAccuracy": 0.5, "evalMacroF1": 0.25}
    job["status"]["progress"] |= {"metrics": {"accuracy": 0.75}, "evalMetrics": held_out}
    Display(pipe).show(job)
    assert "accuracy 75.0%  held-out 50.0%  held-out macro F1 0.2500" in pipe.getvalue()


def test_a_terminal_gets_a_log_as_text_however_it_is_cut_into_chunks():
    at = datetime(2026, 1, 1, 9, 30).astimezone().isoformat()
    entries = [
        {"timestamp": at, "level": "INFO", "rank": 0, "message": "step 1/2"},
        {"timestamp": at, "level": "ERROR", "rank": 3, "message": "failed\x1b[2J", "exc_info": "Traceback\n  here"},
        {"message": "from a library"},
        7,
    ]
    log = "".join(json.dumps(entry) + "\n" for entry in entries).encode() + "no end é".encode()
    terminal = Terminal()
    print_log((bytes([byte]) for byte in log), terminal)
    assert terminal.getvalue().splitlines() == [
        "09:30:00 step 1/2",
        "09:30:00 rank 3: error: failed?[2J",
        "Traceback",
        "  here",
        '{"message": "from a library"}',
        "7",
        "no end é",
    ]


def test_a_watch_reports_a_reason_that_only_a_newer_operator_knows():
    status = {"phase": "Failed", "reason": "Overheated", "field": "spec.resources", "message": "open a window", "x": 1}
    job = {"metadata": {"name": "job", "uid": "uid"}, "status": status}
    cluster = SimpleNamespace(find_job=lambda name: job, list_events=lambda uids: [])

    with pytest.raises(RunFailed, match=r"^Overheated: spec\.resources: open a window$"):
        follow(cluster, [Job(job)], Format.TEXT, as_list=False)


def test_the_version_is_that_of_the_package():
    assert finetune("--version").out == f"{version('finetune-operator')}\n"


def test_a_terminal_gets_a_bar_and_a_sparkline(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    terminal = Terminal()
    with Display(terminal) as display:
        for step, loss in enumerate((3.0, 1.0), start=1):
            display.show(running(step, loss, message="[bold]as written"))
    for shown in ("━", "█▁", "2/10", "2xH100", "[bold]as written"):
        assert shown in terminal.getvalue()


def test_a_job_that_ended_with_only_the_single_fields_shows_its_rewards():
    progress = {"step": 2, "totalSteps": 2, "loss": 0.5, "rewardAccuracy": 0.75, "evalRewardAccuracy": 0.5}
    status = {"phase": "Succeeded", "summary": {"step": "2/2"}, "progress": progress}
    stream = io.StringIO()
    Display(stream).show({"metadata": {"name": "job"}, "status": status})
    assert "reward accuracy 75.0%  held-out 50.0%" in stream.getvalue()
