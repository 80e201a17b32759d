"""An objective written in a notebook or a script, as a value that an arm can hold."""

import ast
import inspect
import pickle
import symtable
import textwrap
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from pydantic import Field

from unireid.errors import UserError
from unireid.files import digest
from unireid.settings import Settings

Plain = bool | int | float | str | None
_DEFINED_HERE: dict[bytes, type] = {}


class Custom(Settings):
    name: str
    code: str  # a digest of its source, so that an edit is a new run
    settings: tuple[tuple[str, Plain], ...]
    # By value, for other processes. It is never stored, so nothing that is loaded can bring code.
    pickled: bytes = Field(exclude=True, repr=False)

    @property
    def kind(self) -> Any:
        # Unpickled where it was defined, a class would have its methods replaced by copies.
        if (kind := _DEFINED_HERE.get(self.pickled)) is None:
            return pickle.loads(self.pickled)
        if _digest(kind) != self.code:
            raise UserError(
                f"Something that {self.name} reads has changed since its arm was made. Make it again."
            )
        return kind

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.settings)])


def custom(kind: type, **settings: Plain) -> Custom:
    """For an arm's `objective`: a subclass of its stage's objective, and the keywords of its `setup`."""
    try:
        inspect.signature(kind.setup).bind("self", "catalog", **settings)  # type: ignore[attr-defined]
        code = _digest(kind)
    except (AttributeError, TypeError) as error:
        raise UserError(f"{kind} is no objective whose `setup` takes these settings: {error}.") from None
    except OSError:
        raise UserError(f"The source of {kind} cannot be read. Define it in a notebook or a file.") from None
    fields = {"name": kind.__name__, "code": code, "settings": sorted(settings.items())}
    _DEFINED_HERE[pickled := cloudpickle.dumps(kind)] = kind
    return Custom.parse(fields | {"pickled": pickled})


def _digest(kind: type) -> str:
    return digest(list(_meaning(kind, kind.__module__, set())))


def _outer_names(scope: symtable.SymbolTable) -> set[str]:
    """What code reads from around it. Its own variables, a comprehension's too, may share those names."""
    names = {name.get_name() for name in scope.get_symbols() if name.is_global() and name.is_referenced()}
    return names.union(*map(_outer_names, scope.get_children()))


def _meaning(thing: Any, module: str, seen: set[int]) -> Iterator[str]:
    """The user's code behind `thing` and the values that it reads, without layout or comments."""
    if id(thing) in seen:
        return
    inside: Any = []
    if isinstance(thing, Plain | Settings):
        yield repr(thing)
    elif isinstance(thing, np.ndarray | torch.Tensor):
        yield repr(thing.tolist())
    elif isinstance(thing, list | tuple | dict):
        inside = thing.items() if isinstance(thing, dict) else thing
    elif isinstance(thing, property | cached_property | staticmethod | classmethod | partial):
        inside = [getattr(thing, name, None) for name in ("fget", "func", "__func__", "args", "keywords")]
    elif not (inspect.isclass(thing) or inspect.isfunction(thing)):
        if isinstance(thing, torch.nn.Module) or type(thing).__module__ == module:
            inside = [type(thing), getattr(thing, "__dict__", None)]
    elif thing.__module__ != module or module.startswith("unireid."):
        yield thing.__name__
    elif inspect.isclass(thing):
        members = {name: part for name, part in vars(thing).items() if callable(part) or name[:2] != "__"}
        inside = [thing.__bases__, members]
    else:
        function = inspect.unwrap(thing)
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        yield source
        # Compiled alone, a function finds its enclosing function's variables among the globals.
        names = _outer_names(symtable.symtable(source.replace("nonlocal ", "global "), "<custom>", "exec"))
        known = function.__globals__ | inspect.getclosurevars(function).nonlocals
        inside = [known[name] for name in sorted(names - {"__class__"}) if name in known]
    for part in inside:
        yield from _meaning(part, module, seen | {id(thing)})
