"""The `finetune` command, also installed as `kubectl-finetune`.

Commands import pydantic, the Kubernetes client and the trainer inside their bodies, so that --help answers at once.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from finetune_api.errors import ClusterError, JobError
from finetune_api.extras import MissingExtra, naming_missing_extra
from finetune_api.passwords import hide_passwords_in_logs, print_crash
from finetune_api.process import prepare_process
from finetune_cli.chat import chat
from finetune_cli.check import check
from finetune_cli.cluster.copy import cp
from finetune_cli.cluster.lifecycle import resume, stop, suspend
from finetune_cli.cluster.logs import logs
from finetune_cli.cluster.ls import ls
from finetune_cli.cluster.nodes import nodes
from finetune_cli.cluster.options import command_first
from finetune_cli.cluster.publish import publish
from finetune_cli.cluster.rm import rm
from finetune_cli.cluster.submit import submit
from finetune_cli.cluster.watch import watch
from finetune_cli.doctor import doctor
from finetune_cli.evaluate import evaluate
from finetune_cli.export import export
from finetune_cli.init import init
from finetune_cli.output import RunFailed, print_client_notes, print_error
from finetune_cli.plan import plan
from finetune_cli.push import push
from finetune_cli.report import report
from finetune_cli.run import run

BAD_INPUT_EXIT = 2
FAILED_EXIT = 1

app = typer.Typer(
    help="Fine-tune models on Kubernetes or on this machine, from one manifest.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _print_version(wanted: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("finetune-operator"))
        raise typer.Exit


_ON_A_CLUSTER = (submit, watch, logs, suspend, resume, stop, publish, cp, ls, rm, nodes)
for command in (init, check, plan, *_ON_A_CLUSTER, run, report, evaluate, chat, export, push, doctor):
    app.command()(command)


def _program_name(arguments: list[str]) -> str:
    """Returns the name for usage texts. Completion needs a name without a space, or it would break kubectl's own."""
    about_completion = {"--install-completion", "--show-completion"}.intersection(arguments)
    as_plugin = Path(sys.argv[0]).stem == "kubectl-finetune"
    return "kubectl finetune" if as_plugin and not about_completion else "finetune"


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into SystemExit, so that cleanup code runs.

    By default they end the process at once, which would leave a command's pod and its temporary files behind.
    """
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    defaults = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in defaults:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in defaults:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    hide_passwords_in_logs()
    prepare_process()
    try:
        with print_client_notes(), _exit_on_signals(), naming_missing_extra("this command"):
            app(command_first(arguments), prog_name=_program_name(arguments))
    except ClusterError as error:
        print_error(str(error))
        sys.exit(FAILED_EXIT if error.transient else BAD_INPUT_EXIT)
    except JobError as error:
        print_error(error)
        sys.exit(BAD_INPUT_EXIT)
    except RunFailed as failure:
        print_error(failure.error)
        sys.exit(FAILED_EXIT)
    except MissingExtra as error:
        print_error(str(error))
        sys.exit(BAD_INPUT_EXIT)
    except Exception:
        sys.excepthook = print_crash  # It is set only now, because typer replaces the hook when it starts.
        raise
