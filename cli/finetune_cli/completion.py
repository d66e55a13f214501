"""`kubectl_complete-finetune`, which kubectl runs to complete the plugin's arguments."""

import contextlib
import io
import os
import shlex
import sys

from finetune_cli.cluster.options import command_first
from finetune_cli.main import app

_VARIABLE = "_FINETUNE_COMPLETE"
_OFFER_FILES, _NO_FILES = ":0", ":4"


def main(arguments: list[str] | None = None) -> None:
    """Prints one completion per line, and then a directive for the shell. The last argument is the word being typed."""
    *typed, last = (sys.argv[1:] if arguments is None else arguments) or [""]
    words = [*command_first(typed), last]
    os.environ.update({_VARIABLE: "complete_bash", "COMP_WORDS": shlex.join(["finetune", *words])})
    os.environ["COMP_CWORD"] = str(len(words))
    answer = io.StringIO()
    with contextlib.redirect_stdout(answer), contextlib.suppress(SystemExit):
        app([], prog_name="finetune", complete_var=_VARIABLE)
    choices = answer.getvalue().split()
    print(*choices, _NO_FILES if choices else _OFFER_FILES, sep="\n")
