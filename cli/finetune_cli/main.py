"""The `finetune` command, also installed as `kubectl-finetune`.

Commands import pydantic, the Kubernetes client and the trainer inside their bodies, so that --help answers at once.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from finetune_api.errors import JobError
from finetune_cli.check import check
from finetune_cli.cluster.client import ClusterError
from finetune_cli.cluster.logs import logs
from finetune_cli.cluster.nodes import nodes
from finetune_cli.cluster.options import command_first
from finetune_cli.cluster.submit import submit
from finetune_cli.cluster.suspension import resume, suspend
from finetune_cli.cluster.watch import watch
from finetune_cli.doctor import doctor
from finetune_cli.init import init
from finetune_cli.output import RunFailed, print_error
from finetune_cli.plan import plan
from finetune_cli.report import report
from finetune_cli.run import run

BAD_INPUT_EXIT = 2
FAILED_EXIT = 1
_TRAINER_MODULES = (
    "accelerate",
    "numpy",
    "peft",
    "prometheus_client",
    "psutil",
    "pyarrow",
    "pythonjsonlogger",
    "s3fs",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
)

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


for command in (init, check, plan, submit, watch, logs, suspend, resume, nodes, run, report, doctor):
    app.command()(command)


def _program_name(arguments: list[str]) -> str:
    """The name in usage texts. Completion needs a name without a space, or it would break kubectl's own."""
    about_completion = {"--install-completion", "--show-completion"}.intersection(arguments)
    as_plugin = Path(sys.argv[0]).stem == "kubectl-finetune"
    return "kubectl finetune" if as_plugin and not about_completion else "finetune"


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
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
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _TRAINER_MODULES:
            raise
        print_error(f"this command needs {module}, from the trainer extra: pip install 'finetune-operator[trainer]'")
        sys.exit(BAD_INPUT_EXIT)
