"""An objective written in a notebook or a script, as a value that an arm can hold."""

import ast
import inspect
import pickle
import textwrap
from collections.abc import Iterator
from typing import Any

import cloudpickle
from pydantic import Field

from unireid.errors import UserError
from unireid.files import digest
from unireid.settings import Settings

Plain = bool | int | float | str | None


class Custom(Settings):
    name: str
    code: str  # a digest of its source, so that an edit is a new run
    settings: tuple[tuple[str, Plain], ...]
    # By value, for other processes. It is never stored, so nothing that is loaded can bring code.
    pickled: bytes = Field(exclude=True, repr=False)

    @property
    def kind(self) -> Any:
        return pickle.loads(self.pickled)

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.settings)])


def custom(kind: type, **settings: Plain) -> Custom:
    """For an arm's `objective`: a subclass of its stage's objective, and the keywords of its `setup`."""
    try:
        inspect.signature(kind.setup).bind("self", "catalog", **settings)  # type: ignore[attr-defined]
        code = digest(list(_meaning(kind, kind.__module__, set())))
    except (AttributeError, TypeError) as error:
        raise UserError(f"{kind} is no objective whose `setup` takes these settings: {error}.") from None
    except OSError:
        raise UserError(f"The source of {kind} cannot be read. Define it in a notebook or a file.") from None
    fields = {"name": kind.__name__, "code": code, "settings": sorted(settings.items())}
    return Custom.parse(fields | {"pickled": cloudpickle.dumps(kind)})


def _meaning(thing: Any, module: str, seen: set[Any]) -> Iterator[str]:
    """The user's code behind `thing` and the constants that it reads, without layout or comments."""
    if isinstance(thing, Plain | Settings):
        yield repr(thing)
    elif isinstance(thing, list | tuple | dict):
        for part in thing.items() if isinstance(thing, dict) else thing:
            yield from _meaning(part, module, seen)
    elif isinstance(thing, property | staticmethod | classmethod):
        yield from _meaning(thing.fget if isinstance(thing, property) else thing.__func__, module, seen)
    elif not (inspect.isclass(thing) or inspect.isfunction(thing)) or thing in seen:
        return
    elif thing.__module__ != module or module.startswith("unireid."):
        yield thing.__name__
    elif inspect.isclass(thing):
        members = {name: part for name, part in vars(thing).items() if callable(part) or name[:2] != "__"}
        yield from _meaning([thing.__bases__, members], module, seen | {thing})
    else:
        thing = inspect.unwrap(thing)
        tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
        yield ast.unparse(tree)
        names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
        known = thing.__globals__ | inspect.getclosurevars(thing).nonlocals
        outside = [known[name] for name in names if name in known and name not in thing.__code__.co_varnames]
        yield from _meaning(outside, module, seen | {thing})
