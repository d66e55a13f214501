"""The main module of a grader's process. It answers each line of JSON on a socket with one line.

The first request names the grader, and each later one holds a batch. A reply has `scores` or `error`. Only the standard
library is imported here, so that the process starts in a few hundredths of a second.
"""

import contextlib
import faulthandler
import json
import os
import random
import re
import socket
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from finetune_api.process import hide_torchao
from finetune_trainer.grading.builtin import UnusableExpectedAnswer, is_right
from finetune_trainer.grading.functions import BadGrader, GraderFunction, WrongLength

_BAD_ENCODING = re.compile(r"source code .*null bytes|\(unicode error\) 'utf-8'")
"""What Python says about a source file in UTF-16 or in a Windows code page."""


class _Grader:
    def __init__(self, code_dir: Path) -> None:
        self._code_dir = code_dir
        self._spec: dict[str, Any] = {}
        self._function: GraderFunction | None = None
        self._model: Callable[[list[Any]], list[float | None]] | None = None

    def reply_to(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"scores": self._load(request) if "grader" in request else self._grade(request)}
        except BaseException as error:  # sys.exit() and a cancelled task raise errors that are not Exceptions.
            return {"error": self._describe(error), "wrongLength": isinstance(error, WrongLength)}

    def _load(self, request: dict[str, Any]) -> list[float | None]:
        self._spec = spec = request["grader"]
        if "model" in spec:
            hide_torchao()
            from finetune_trainer.grading.reward_model import RewardModel  # It imports torch.

            self._model = RewardModel(request["model"])
        elif "function" in spec:
            self._function = GraderFunction(spec["function"], self._code_dir)
        elif spec["builtin"] == "math":
            is_right("math", None, "$1$", "$1$")  # The imports belong to the start, which has a longer time limit.
        return []

    def _grade(self, request: dict[str, Any]) -> list[float | None]:
        if self._model:
            return self._model(request["pairs"])
        if self._function:
            return self._function(request["keywords"], request["step"], request["totalSteps"])
        builtin, pattern = self._spec["builtin"], self._spec.get("pattern")
        return [float(is_right(builtin, pattern, answer, expected)) for answer, expected in request["pairs"]]

    def _describe(self, error: BaseException) -> str:
        """Says what went wrong, and on which line of the job's code."""
        places = [self._function.definition] if self._function else []
        places += [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, BadGrader | UnusableExpectedAnswer):
            text = str(error)
        elif isinstance(error, SystemExit):
            text = f"it called sys.exit({error.code!r})"
        elif isinstance(error, SyntaxError):
            text = f"{type(error).__name__}: {error.msg}"
            places.append((error.filename or "", error.lineno or 0))
        elif isinstance(error, ModuleNotFoundError):
            text += ". Install it in the job's image, or put it beside the code and name their folder in spec.code.uri"
        elif isinstance(error, ImportError | AttributeError) and (hidden := self._hidden_module(str(error))):
            text += f". Rename {hidden}.py, since `import {hidden}` finds the standard library's module"
        if isinstance(error, SyntaxError | ValueError) and not self._function and _BAD_ENCODING.search(text):
            text += ". Save the code as UTF-8"
        for file, line in filter(None, reversed(places)):
            if Path(file).is_relative_to(self._code_dir):
                text = f"{file}, line {line}: {text}"
                break
        return text.replace(f"{self._code_dir}{os.sep}", "")

    def _hidden_module(self, message: str) -> str | None:
        names = sys.stdlib_module_names.intersection(path.stem for path in self._code_dir.glob("*.py"))
        return next((name for name in sorted(names) if repr(name) in message), None)


def _seed(request: bytes) -> None:
    """Seeds from the request alone, so that a score does not depend on what this process has graded before."""
    seed = zlib.crc32(request)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def main(descriptor: int, code_dir: Path) -> None:
    faulthandler.enable()
    # When memory runs out, the kernel should kill this process and not a rank. Only Linux has the file.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.chdir(code_dir)
    os.set_inheritable(descriptor, False)
    del sys.argv[1:]  # A module may parse the command line when it is imported.
    connection, grader = socket.socket(fileno=descriptor), _Grader(code_dir)
    for line in connection.makefile("rb"):
        _seed(line)
        connection.sendall(json.dumps(grader.reply_to(json.loads(line))).encode() + b"\n")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]).resolve())
