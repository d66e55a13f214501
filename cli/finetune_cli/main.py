"""The `finetune` command, also installed as `kubectl-finetune`.

Commands import pydantic, the Kubernetes client and the trainer inside their bodies, so that --help answers at once.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from finetune_api.errors import JobError
from finetune_cli.check import check
from finetune_cli.cluster.api import ClusterError
from finetune_cli.cluster.logs import logs
from finetune_cli.cluster.nodes import nodes
from finetune_cli.cluster.options import CONNECTION_FLAGS
from finetune_cli.cluster.submit import submit
from finetune_cli.cluster.suspension import resume, suspend
from finetune_cli.cluster.watch import watch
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


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("finetune-operator"))
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """typer takes the options that stand before the command from this signature."""


for command in (init, check, plan, submit, watch, logs, suspend, resume, nodes, run, report):
    app.command()(command)


def _command_first(arguments: list[str]) -> list[str]:
    """kubectl takes -n and its kin before the command too."""
    taken = 0
    while taken < len(arguments) and arguments[taken].partition("=")[0] in CONNECTION_FLAGS:
        taken += 1 if "=" in arguments[taken] else 2
    return [*arguments[taken : taken + 1], *arguments[:taken], *arguments[taken + 1 :]]


def main(arguments: list[str] | None = None) -> None:
    name = "kubectl finetune" if Path(sys.argv[0]).stem == "kubectl-finetune" else "finetune"
    try:
        app(_command_first(sys.argv[1:] if arguments is None else arguments), prog_name=name)
    except ClusterError as error:
        print_error(str(error))
        sys.exit(FAILED_EXIT if error.passing else BAD_INPUT_EXIT)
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
