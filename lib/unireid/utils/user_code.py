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
from contextlib import ExitStack, suppress
from enum import Enum
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType, NoneType
from typing import Any

import cloudpickle
import torch
from pydantic import Field

from unireid.utils.digests import digest
from unireid.utils.errors import UserError
from unireid.utils.settings import Settings

Plain = bool | int | float | str | None
UNPICKLABLE = TypeError, RuntimeError, pickle.PicklingError
_DEFINED_HERE: dict = {}  # classes by their digest


class Custom(Settings):
    """An objective that was written in a notebook or a script. `custom` makes one."""

    name: str
    code: str  # a digest of all that it refers to, so that an edit is a new run
    settings: tuple[tuple[str, Plain], ...]
    pickled: bytes = Field(b"", exclude=True, repr=False)  # never stored, so no file can bring code

    @property
    def kind(self) -> Any:
        """The class as it was when the arm was made: itself if nothing has changed since, or else a copy."""
        kind = _DEFINED_HERE.get(self.code)
        if kind and _Walk()(kind) == self.code:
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
    walk = _Walk()
    code = walk(kind)
    _DEFINED_HERE[code] = kind
    pickled = _snapshot(kind, walk.modules)
    return Custom.parse(
        {"name": kind.__name__, "code": code, "settings": sorted(settings.items()), "pickled": pickled}
    )


def names_in(method: Any, kind: type) -> set:
    """The names and strings in a method of `kind`, and in the user's own functions that it calls."""
    walk = _Walk(*kind.__mro__)
    walk([method, getattr(inspect.unwrap(method), "__code__", None)])
    return walk.names


def _snapshot(kind: type, own_modules: set[str]) -> bytes:
    """For `pickle.loads`. It is empty if something, such as an open file, cannot be copied."""
    names = own_modules & sys.modules.keys() - cloudpickle.list_registry_pickle_by_value()
    content = io.BytesIO()
    with ExitStack() as stack, suppress(*UNPICKLABLE):
        for module in map(sys.modules.get, names):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Copier(content).dump(kind)
        return content.getvalue()
    return b""


class _Copier(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """Each class is made anew. cloudpickle would find the original again, and overwrite it."""
        reduced = super().reducer_override(thing)
        is_by_value = reduced is not NotImplemented and len(reduced) > 2
        if not (is_by_value and isinstance(thing, type)) or issubclass(thing, Enum):
            return reduced
        origin = {
            name: value for name, value in vars(thing).items() if name in ("__module__", "__orig_bases__")
        }
        return type(thing), (thing.__name__, thing.__bases__, origin), *reduced[2:]


class _Walk:
    """Calling it gives a digest that changes with the user's own code, and with any value that it reads.

    It reads bytecode, which holds no comments, no docstrings and no layout.
    """

    def __init__(self, *skipped: Any) -> None:
        self.known = {id(thing): (thing, "") for thing in skipped}  # It holds each, so no id is used again.
        self.modules: set = set()  # the user's own that were met
        self.names: set = set()  # and the strings

    def __call__(self, thing: Any) -> str:
        if type(thing) in (NoneType, bool, int, float, complex, str):
            self.names.add(thing)
            return repr(thing)
        if type(thing) is bytes:
            return hashlib.sha256(thing).hexdigest()
        if id(thing) not in self.known:
            self.known[id(thing)] = thing, "a cycle"
            parts = list(map(self, self._parts(thing)))
            if isinstance(thing, set | frozenset):
                parts.sort()
            self.known[id(thing)] = thing, digest([type(thing).__name__, parts])
        return self.known[id(thing)][1]

    def _parts(self, thing: Any) -> Any:
        if type(thing) in (list, tuple, set, frozenset):
            return thing
        if type(thing) in (dict, MappingProxyType):
            return thing.items()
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
            read = _globals(thing.__code__, thing.__globals__)
            return (
                thing.__code__,
                thing.__defaults__,
                thing.__kwdefaults__,
                vars(thing),
                *_closure(thing),
                *read,
            )
        if isinstance(thing, property):
            return thing.fget, thing.fset
        if isinstance(thing, FunctionType | staticmethod | classmethod) or hasattr(type(thing), "cache_info"):
            settings = [value for value in _closure(thing) if isinstance(value, Plain | tuple)]
            return [
                getattr(thing, name, None) for name in ("__module__", "__name__", "__wrapped__")
            ], settings
        if type(thing).__module__.startswith("unireid.") and hasattr(type(thing), "fingerprint"):
            return [thing.fingerprint]  # without its caches, which fill as a study goes on
        try:  # Any other object is what pickle would keep of it.
            reduced = copyreg.dispatch_table.get(type(thing), lambda it: it.__reduce_ex__(4))(thing)
        except UNPICKLABLE:
            return type(thing), getattr(thing, "__dict__", None)
        return [  # The parts after the third may be iterators over its items.
            list(part) if at > 2 and isinstance(part, Iterator) else part for at, part in enumerate(reduced)
        ]

    def _is_own(self, module: str) -> bool:
        """Neither Python's, nor ours, nor an installed library's."""
        package = module.partition(".")[0]
        if package != "__main__" and (
            package in {"unireid", *sys.stdlib_module_names} or _is_installed(package)
        ):
            return False
        self.modules |= {module} - {"__main__"}
        return True


def _is_installed(package: str) -> bool:
    """In site-packages, or wherever else an installer has listed it, as `pip install --target` does."""
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    if any(map(file.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])):
        return True
    records = file.parent.parent.glob("*.dist-info/RECORD")
    return any(f"\n{package}/".encode() in b"\n" + record.read_bytes() for record in records)


def _members(names: Mapping) -> list:
    """Without what Python adds, such as the docstring and the file's name."""
    return [(name, names[name]) for name in sorted(names) if name[:2] != "__" or callable(names[name])]


def _closure(function: Any) -> Iterator:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents


def _globals(code: CodeType, known: Mapping) -> Iterator:
    """What this code reads from around it, or imports as it runs."""
    module = ""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield known.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            module = step.argval or known.get("__package__", "")
            with suppress(ImportError, ValueError, AttributeError):
                yield import_module(module)
        elif step.opname == "IMPORT_FROM":
            with suppress(ImportError, TypeError):
                yield import_module(f"{module}.{step.argval}")
        elif isinstance(step.argval, CodeType):
            yield from _globals(step.argval, known)
