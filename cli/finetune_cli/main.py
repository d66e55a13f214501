"""The `finetune` command, also installed as `kubectl-finetune`.

Commands import pydantic, the Kubernetes client and the trainer inside their bodies, so that --help answers at once.
"""

import importlib
import importlib.util
import sys

import typer

from finetune_api.errors import JobError
from finetune_cli.output import RunFailed, print_error

BAD_INPUT_EXIT = 2
FAILED_EXIT = 1
_TRAINER_MODULES = frozenset(
    {"accelerate", "jinja2", "numpy", "peft", "prometheus_client", "pyarrow", "s3fs", "safetensors", "tokenizers"}
    | {"torch", "transformers"}
)

app = typer.Typer(
    help="Fine-tune models on Kubernetes or on this machine, from one manifest.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _common() -> None:
    pass


for _name in ("check", "run", "report"):
    if importlib.util.find_spec(f"finetune_cli.{_name}"):
        app.command()(getattr(importlib.import_module(f"finetune_cli.{_name}"), _name))


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments)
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
