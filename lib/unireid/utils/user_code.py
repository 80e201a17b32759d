"""A class that a user wrote, as a value: a hash of all that it refers to, and a copy of that as it is now."""

import copyreg
import dis
import hashlib
import inspect
import io
import pickle
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import torch
from pydantic import Field

from unireid.utils.digests import digest
from unireid.utils.errors import UserError
from unireid.utils.settings import Settings

Plain = bool | int | float | str | None
_DEFINED_HERE: dict[str, type] = {}


class Custom(Settings):
    """An objective that was written in a notebook or a script. `custom` makes one."""

    name: str
    code: str  # a digest of all that it refers to, so that an edit is a new run
    settings: tuple[tuple[str, Plain], ...]
    pickled: bytes = Field(b"", exclude=True, repr=False)  # never stored, so no file can bring code

    @property
    def kind(self) -> Any:
        """The class as it was when the arm was made: itself if nothing has changed since, or else a copy."""
        if (kind := _DEFINED_HERE.get(self.code)) and code_digest(kind) == self.code:
            return kind
        if not self.pickled:
            raise UserError(
                f"{self.name} refers to something that cannot be copied, such as an open file, so it trains "
                "only in one process and as it was when its arm was made. Make that thing in `setup`."
            )
        return pickle.loads(self.pickled)

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.settings)])


def described(kind: Any, settings: Mapping[str, Plain]) -> Custom:
    try:
        inspect.signature(kind.setup).bind("self", "catalog", **settings)
    except (AttributeError, TypeError) as error:
        raise UserError(f"{kind} is no objective whose `setup` takes these settings: {error}.") from None
    _DEFINED_HERE[code := code_digest(kind)] = kind
    fields = {"name": kind.__name__, "code": code, "settings": sorted(settings.items())}
    return Custom.parse(fields | {"pickled": snapshot(kind)})


def code_digest(kind: type) -> str:
    """Changes with the user's own code behind `kind`, and with any value that it reads.

    It reads bytecode, which holds no comments, no docstrings and no layout.
    """
    return _Walk()(kind)


def snapshot(kind: type) -> bytes:
    """For `pickle.loads`. It is empty if something, such as an open file, cannot be copied."""
    (walk := _Walk())(kind)
    modules = [sys.modules[name] for name in walk.modules - cloudpickle.list_registry_pickle_by_value()]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        _Copier(content := io.BytesIO()).dump(kind)
        return content.getvalue()
    except (TypeError, RuntimeError, pickle.PicklingError):
        return b""
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _Copier(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """cloudpickle gives a class an id, by which loading it would overwrite the original."""
        reduced = super().reducer_override(thing)
        if reduced is NotImplemented or reduced[0].__name__ != "_make_skeleton_class":
            return reduced
        make, (*arguments, _, extra), *state = reduced
        return make, (*arguments, None, extra), *state


class _Walk:
    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, str]] = {}  # It holds each thing, so that no id is used again.
        self.modules: set[str] = set()  # the user's own that were met

    def __call__(self, thing: Any) -> str:
        if thing is None or type(thing) in (bool, int, float, complex, str):
            return repr(thing)
        if type(thing) is bytes:
            return hashlib.sha256(thing).hexdigest()
        if id(thing) not in self.known:
            self.known[id(thing)] = thing, "a cycle"
            parts = [self(part) for part in self._parts(thing)]
            parts = sorted(parts) if isinstance(thing, set | frozenset) else parts
            self.known[id(thing)] = thing, digest([type(thing).__name__, parts])
        return self.known[id(thing)][1]

    def _parts(self, thing: Any) -> Any:
        if type(thing) in (list, tuple, set, frozenset):
            return thing
        if type(thing) in (dict, MappingProxyType):
            return list(thing.items())
        if isinstance(thing, torch.Tensor):
            content = thing.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8)
            return str(thing.dtype), tuple(thing.shape), content.numpy().tobytes()
        if isinstance(thing, CodeType):
            steps = [
                (step.opname, thing.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)
                for step in dis.get_instructions(thing)
            ]
            return thing.co_argcount, thing.co_varnames, steps
        if isinstance(thing, ModuleType):
            return _members(vars(thing)) if self._is_own(thing.__name__) else [thing.__name__]
        if isinstance(thing, type):
            is_own = self._is_own(thing.__module__)
            return [thing.__bases__, *_members(vars(thing))] if is_own else [thing.__module__, thing.__name__]
        if isinstance(thing, FunctionType) and self._is_own(thing.__globals__.get("__name__", "__main__")):
            defaults = thing.__defaults__, thing.__kwdefaults__
            read = _globals(thing.__code__, thing.__globals__)
            return [thing.__code__, defaults, [*closure(thing)], vars(thing), *read]
        if isinstance(thing, property):
            return thing.fget, thing.fset
        if isinstance(thing, FunctionType | staticmethod | classmethod) or hasattr(type(thing), "cache_info"):
            settings = [value for value in closure(thing) if isinstance(value, Plain | tuple)]
            return thing.__module__, thing.__name__, getattr(thing, "__wrapped__", None), settings
        if type(thing).__module__.startswith("unireid.") and hasattr(type(thing), "fingerprint"):
            return [thing.fingerprint]  # without its caches, which fill as a study goes on
        try:  # Any other object is what pickle would keep of it.
            reduced = copyreg.dispatch_table.get(type(thing), lambda it: it.__reduce_ex__(4))(thing)
        except (TypeError, RuntimeError, pickle.PicklingError):
            return type(thing), getattr(thing, "__dict__", None)
        return [
            list(part) if at > 2 and isinstance(part, Iterator) else part for at, part in enumerate(reduced)
        ]

    def _is_own(self, module: str) -> bool:
        """Neither Python's, nor ours, nor an installed library's."""
        package = module.partition(".")[0]
        file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
        is_installed = any(map(file.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()]))
        if package != "__main__" and (is_installed or package in {"unireid", *sys.stdlib_module_names}):
            return False
        self.modules |= {module} & sys.modules.keys() - {"__main__"}
        return True


def _members(names: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Without what Python adds, such as the docstring and the file's name."""
    return [(name, names[name]) for name in sorted(names) if name[:2] != "__" or callable(names[name])]


def closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents


def _globals(code: CodeType, known: Mapping[str, Any]) -> Iterator[Any]:
    """What this code reads from around it, or imports as it runs."""
    module = ""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield known.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):
                yield import_module(module := step.argval or known.get("__package__") or "")
        elif step.opname == "IMPORT_FROM":
            with suppress(ImportError, TypeError):
                yield import_module(f"{module}.{step.argval}")
        elif isinstance(step.argval, CodeType):
            yield from _globals(step.argval, known)
