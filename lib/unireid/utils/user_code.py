"""A class that a user wrote, as a value: a hash of all that it refers to, and a copy of that as it is now."""

import dis
import hashlib
import io
import pickle
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from unireid.utils.digests import digest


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
        if type(thing) is dict:
            return list(thing.items())
        if isinstance(thing, torch.Tensor):
            content = thing.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8)
            return str(thing.dtype), tuple(thing.shape), content.numpy().tobytes()
        if isinstance(thing, CodeType):
            steps = [(step.opname, step.argval) for step in dis.get_instructions(thing)]
            return thing.co_argcount, thing.co_varnames, steps
        if isinstance(thing, ModuleType):
            return _members(vars(thing)) if self._is_own(thing.__name__) else [thing.__name__]
        if isinstance(thing, type):
            is_own = self._is_own(thing.__module__)
            return [thing.__bases__, *_members(vars(thing))] if is_own else [thing.__module__, thing.__name__]
        if isinstance(thing, FunctionType) and self._is_own(thing.__globals__.get("__name__", "__main__")):
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            defaults = thing.__defaults__, thing.__kwdefaults__
            return [
                thing.__code__,
                defaults,
                cells,
                vars(thing),
                *_globals(thing.__code__, thing.__globals__),
            ]
        if isinstance(thing, property):
            return thing.fget, thing.fset
        if isinstance(thing, FunctionType | staticmethod | classmethod) or hasattr(type(thing), "cache_info"):
            return thing.__module__, thing.__name__, getattr(thing, "__wrapped__", None)
        if type(thing).__module__.startswith("unireid.") and hasattr(type(thing), "fingerprint"):
            return [thing.fingerprint]  # without its caches, which fill as a study goes on
        try:  # Any other object is what pickle would keep of it.
            reduced = thing.__reduce_ex__(4)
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


def _globals(code: CodeType, known: Mapping[str, Any]) -> Iterator[Any]:
    """What this code reads from around it, or imports as it runs."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield known.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):
                yield import_module(step.argval or known.get("__package__") or "")
        elif isinstance(step.argval, CodeType):
            yield from _globals(step.argval, known)
