"""Overrides of private functions of transformers and PEFT, which fail if the library does not call them.

A library may rename such a function in any release. A plain override would then be ignored without an error, and the
model would load unsharded, for example, or from weights that are still quantized.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class OverrideIgnored(RuntimeError):
    def __init__(self, owner: Any, name: str, problem: str) -> None:
        super().__init__(
            f"The trainer overrides {owner.__name__}.{name}, which {problem}. "
            "Install the versions of transformers and PEFT that the trainer requires"
        )


class Override:
    """A replacement for the function `name` of a class or a module. It counts its calls."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        if not hasattr(owner, name):
            raise OverrideIgnored(owner, name, "does not exist")
        self._owner = owner
        self._name = name
        self._replacement = replacement
        self._calls = 0

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._calls += 1
        return self._replacement(*arguments, **options)

    @contextmanager
    def must_run(self) -> Iterator[None]:
        calls_before = self._calls
        yield
        if self._calls == calls_before:
            raise OverrideIgnored(self._owner, self._name, "was never called")


@contextmanager
def overridden(module: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces a module's function during the block, which must call it."""
    override = Override(module, name, replacement)
    original = getattr(module, name)
    setattr(module, name, override)
    try:
        with override.must_run():
            yield
    finally:
        setattr(module, name, original)


def with_override(parent: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Returns a subclass for loading, in which `replacement` overrides `__init__` or a hook of `from_pretrained`.

    `replacement` gets the model as its first argument. The model's class is first reset to the stock class, because
    transformers, PEFT and the patches look a model up by its class. `parent` may itself be such a subclass.
    """
    stock_class = vars(parent).get("_stock_class", parent)
    override = Override(parent, name, replacement)

    def hook(model: Any, *arguments: Any, **options: Any) -> Any:
        model.__class__ = stock_class
        return override(model, *arguments, **options)

    def from_pretrained(cls: Any, *arguments: Any, **options: Any) -> Any:
        with override.must_run():
            return super(subclass, cls).from_pretrained(*arguments, **options)

    members = {"__module__": parent.__module__, "_stock_class": stock_class}
    methods = {name: hook, "from_pretrained": classmethod(from_pretrained)}
    subclass: Any = type(parent.__name__, (parent,), members | methods)
    return subclass
