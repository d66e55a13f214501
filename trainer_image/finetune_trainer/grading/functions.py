"""Imports a user's grader function and calls it as TRL calls a reward function. It runs in a grader's process."""

import asyncio
import functools
import importlib
import inspect
import math
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "finetune_code"
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class BadGrader(Exception):
    """The function cannot be found or called, or its result is not a list of scores."""


class WrongLength(BadGrader):
    """The function's list does not have one score for each completion."""


class GraderFunction:
    def __init__(self, reference: str, code_dir: Path) -> None:
        # One loop serves all calls, because an HTTP client that a module keeps is bound to the first loop that uses it.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._function = _find(reference, code_dir)

    def __call__(self, keywords: dict[str, Any], step: int, total_steps: int) -> list[float | None]:
        count = len(keywords["completions"])
        keywords = keywords | {
            "trainer_state": SimpleNamespace(
                global_step=step, max_steps=total_steps, is_world_process_zero=True, is_local_process_zero=True
            ),
            "log_metric": _not_recorded,
            "log_extra": _not_recorded,
        }
        result = self._function(**_accepted(self._function, keywords))
        if inspect.isawaitable(result):
            result = self._loop.run_until_complete(result)
        if isinstance(result, str | bytes | Mapping | Set) or not isinstance(result, Iterable):
            raise BadGrader(f"it returned {_shown(result)}, not a list with a number or None for each completion")
        scores = list(result)
        if len(scores) != count:
            raise WrongLength(f"it returned a list of length {len(scores)}, but `completions` has length {count}")
        return [_score(value) for value in scores]

    @property
    def definition(self) -> tuple[str, int] | None:
        """The file and the line on which the function is defined."""
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
        code = getattr(function, "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else None


def _find(reference: str, code_dir: Path) -> Callable[..., Any]:
    module_name, _, name = reference.partition(":")
    found: Any = _import(module_name, code_dir)
    for part in name.split("."):
        if not hasattr(found, part):
            names = [key for key, value in inspect.getmembers(found, callable) if not key.startswith("_")]
            raise BadGrader(f"{module_name} has no {name}; its functions are: {', '.join(names[:20]) or 'none'}")
        found = getattr(found, part)
    if not callable(found) or inspect.isclass(found):
        raise BadGrader(f"{name} is {'a class' if callable(found) else _shown(found)}, not a function")
    return found  # type: ignore[no-any-return]


def _import(name: str, code_dir: Path) -> ModuleType:
    # The job's modules come before installed packages, as a script's do. They come after the standard library, because
    # a math.py or a random.py would otherwise break every package that imports the real one.
    standard_library = str(Path(os.__file__).parent)
    last_standard = max(index for index, path in enumerate(sys.path) if _is_standard(path, standard_library))
    sys.path.insert(last_standard + 1, str(code_dir))
    top = name.partition(".")[0]
    is_in_code = PathFinder.find_spec(top, [str(code_dir)]) is not None
    qualified = name
    if is_in_code and (top in sys.stdlib_module_names or top in sys.modules or (code_dir / "__init__.py").exists()):
        # Inside a package the module's name collides with nothing, and its relative imports work.
        package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
        package.__path__ = [str(code_dir)]
        qualified = f"{_PACKAGE}.{name}"
    try:
        return importlib.import_module(qualified)
    except ModuleNotFoundError as error:
        if not f"{qualified}.".startswith(f"{error.name}."):
            raise
        files = sorted(path.relative_to(code_dir).with_suffix("") for path in code_dir.rglob("*.py"))
        modules = ", ".join(".".join(file.parts) for file in files[:20])
        fix = f"the modules in spec.code are: {modules}" if files else "set spec.code.uri to the file that holds it"
        raise BadGrader(f"there is no module {name}; {fix}") from error


def _is_standard(path: str, standard_library: str) -> bool:
    return path == standard_library or Path(path).name == "lib-dynload"


def _accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that the function takes."""
    own = inspect.signature(function, follow_wrapped=False).parameters.values()
    if missing := _missing(own, keywords):
        offered = ", ".join(keywords)
        raise BadGrader(f"it needs the argument {missing}, which is not a column of the row; it can take: {offered}")
    parameters = own
    if not any(parameter.kind in _NAMED for parameter in own):
        # A decorator that takes only *args and **kwargs passes them on, so the function inside it decides.
        wrapped = inspect.signature(function).parameters.values()
        parameters = own if _missing(wrapped, keywords) else wrapped
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return keywords
    names = {parameter.name for parameter in parameters if parameter.kind in _NAMED}
    return {name: value for name, value in keywords.items() if name in names}


def _missing(parameters: Iterable[inspect.Parameter], keywords: dict[str, Any]) -> str | None:
    required = (each.name for each in parameters if each.kind in _NAMED and each.default is each.empty)
    return next((name for name in required if name not in keywords), None)


def _score(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise BadGrader(f"its list holds {_shown(value)}, not a number or None")
    if math.isnan(score := float(value)):
        _note("a grader returned NaN. As in TRL, that means the same as None: the grader does not apply to the answer")
        return None
    if math.isinf(score):
        raise BadGrader(f"it returned {score}, and a score must be finite")
    return score


def _shown(value: object) -> str:
    return "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"


def _not_recorded(*_: object, **__: object) -> None:
    _note("a grader called log_metric or log_extra. Those values are not recorded, but each grader's score is")


@functools.cache
def _note(text: str) -> None:
    print(f"Note: {text}.", file=sys.stderr)
