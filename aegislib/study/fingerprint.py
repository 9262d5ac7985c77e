"""A hash of everything that a cell's result depends on, so that a stale result is never served."""

import ast
import hashlib
import inspect
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
import pandas as pd
import torch

import aegislib
from aegislib import catalog
from aegislib.devices import best_device

PACKAGE = Path(aegislib.__file__).parent
LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "pandas", "cma", "pymoo", "mlxtend", "numba")


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


@cache
def _module(name: str) -> tuple[str, frozenset[str]]:
    """A module of ours without its comments and docstrings, and the modules of ours that it imports."""
    path = PACKAGE.joinpath(*name.split(".")[1:]).with_suffix(".py")
    if not path.is_file():  # a package, or a name within a module. A public name stands for its own module
        public = name.removeprefix("aegislib.")
        return "", frozenset([getattr(aegislib, public).__module__] if public in aegislib.__all__ else [])
    tree, imported = ast.parse(path.read_text(encoding="utf-8")), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
        elif isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("aegislib"):
            imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    source = ast.unparse(tree)
    tables = (table.read_text(encoding="utf-8") for table in sorted(path.parent.glob("*.tsv")) if table.name in source)
    return source + "".join(tables), frozenset(imported)


@cache
def _is_installed(module: str) -> bool:
    """Whether it is Python's or another library's, and so changes only with its version."""
    file = getattr(sys.modules.get(module), "__file__", None)
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    built_in = module.partition(".")[0] in sys.stdlib_module_names
    return built_in or (file is not None and any(map(Path(file).is_relative_to, folders)))


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


class _Fingerprint:
    """Follows a value to all that it holds. Our code counts by its modules' source, another library's by its name and
    version, and a notebook's or a user's by its bytecode and whatever that names."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._modules: set[str] = set()
        self._open: list[int] = []  # the ids of the values that are being followed

    def digest(self) -> str:
        sources = [_module(name)[0] for name in sorted(self._modules)]
        return hashlib.sha256(repr([self._parts, [source for source in sources if source]]).encode()).hexdigest()

    def add(self, value: Any) -> Self:
        if value is None or value is Ellipsis or type(value) in (bool, int, float, complex, str, bytes, range):
            self._parts.append(value)
        elif id(value) in self._open:
            self._parts.append(("again", self._open.index(id(value))))
        else:
            self._open.append(id(value))
            inside = self._contents(value)
            self._parts.append((type(value).__name__, len(inside)))
            for each in inside:
                self.add(each)
            self._open.pop()
        return self

    def _add_module(self, name: str) -> None:
        if name not in self._modules:
            self._modules.add(name)
            for imported in _module(name)[1]:
                self._add_module(imported)

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            return [joblib.hash(value.detach().cpu().contiguous().numpy())]
        if type(value) in (np.ndarray, pd.DataFrame, pd.Series):
            return [joblib.hash(value)]
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if type(value) in (set, frozenset):  # their order differs from process to process
            return sorted(_Fingerprint().add(each).digest() for each in value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable, value.co_consts]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if hasattr(value, "cache_info"):
            return [value.__wrapped__]
        if (
            inspect.ismodule(value)
            or inspect.isclass(value)
            or (inspect.isroutine(value) and type(value) is not partial)
        ):
            return self._definition(value)
        try:  # the recipe by which `copy` would rebuild it, which nothing here runs
            recipe = value.__reduce_ex__(4)
        except TypeError:
            raise TypeError(f"a cell depends on a {type(value).__name__}, which cannot be fingerprinted") from None
        return [list(each) if isinstance(each, Iterator) else each for each in recipe]

    def _definition(self, value: Any) -> list[Any]:
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or "builtins"
        if value is aegislib:
            raise TypeError("a cell must import the names that it uses: `from aegislib import minimize`")
        captured = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        if home.partition(".")[0] == "aegislib":
            self._add_module(home)
            return [home, value.__name__, captured]
        if _is_installed(home):
            library = sys.modules.get(home.partition(".")[0])
            own = [each for each in captured if inspect.isfunction(each) and not _is_installed(each.__module__)]
            return [home, value.__name__, str(getattr(library, "__version__", "")), own]
        if not inspect.isfunction(value):
            members = {name: each for name, each in vars(value).items() if _is_written(name, each)}
            return [getattr(value, "__bases__", ()), members]
        names = sorted(_names(value.__code__))
        for name in names:  # what it imports for itself
            if name.startswith("aegislib.") or ("aegislib" in names and name in aegislib.__all__):
                self._add_module(name if "." in name else f"aegislib.{name}")
        named = [value.__globals__[name] for name in names if name in value.__globals__]
        return [value.__code__, named, captured, value.__defaults__, value.__kwdefaults__]


def _is_written(name: str, member: Any) -> bool:
    """Of a class's or a module's members: not one of those that Python keeps for itself."""
    if name.startswith("__annotate"):  # it evaluates the annotations, and holds the whole class to do so
        return False
    return inspect.isfunction(member) or not (name.startswith(("__", "_abc")) or inspect.ismemberdescriptor(member))


def code_fingerprint(function: Callable[..., Any]) -> str:
    """Raises TypeError if it depends on something that cannot be followed, such as an open file."""
    return _Fingerprint().add(function).digest()


def data_checksums(settings: dict[str, Any]) -> dict[str, str]:
    """The checksum of each public dataset that a setting names."""
    return {v: catalog.checksum(v) for v in settings.values() if isinstance(v, str) and v in catalog.DATASETS}


def cell_key(code: str, settings: dict[str, Any]) -> str:
    """The kind of device counts too, since a GPU draws other random numbers."""
    inputs = [code, dict(sorted(settings.items())), data_checksums(settings), versions(), best_device().type]
    return _Fingerprint().add(inputs).digest()
