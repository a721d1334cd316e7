"""Dynamo's guards, which it checks at every call: those that we do without, and a quicker form.

Dynamo keeps a tree with several objects for each guard, and a model that waits for the host spends
a fifth of its time walking it from cold caches. So the plain guards on the module and on globals
become the lines of one function, which is then a single guard. Dynamo keeps any other.
"""

import ast
import functools
import inspect
import re
from collections import OrderedDict
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    ModuleType,
    NoneType,
)
from typing import Any

import torch
from torch import nn

from normfuse.torch._private_dynamo import Guard, Guards
from normfuse.torch._tensors import PLAIN_TYPES

# What our own forward reads while it is traced. Dynamo may reach PyTorch's names through ours.
_OURS = re.compile(
    r"G\['__import_normfuse_dot_torch(_dot__(forward|blocks|private|in_dynamo)'\]|'\]\._in_dynamo)"
    r"(?!.*\.(torch|nn|F)\b)"
)
_CELL = re.compile(r"(.*\.forward)(\.__func__)?\.__closure__\[\d+\]\.cell_contents(\[\d+\])?")

_ROOT = "L['self']"
_READERS = ("type", "list", "dict.keys", "dict.__getitem__", "object.__getattribute__")
_DICTS = (dict, OrderedDict)
_TABLES = (*_DICTS, MappingProxyType)

# A guard on an object's identity must not keep it alive, unless it lasts anyway.
_LASTING = (type, ModuleType, FunctionType, BuiltinFunctionType, CodeType, NoneType, bool)
_BY_IDENTITY = ("ID", "FUNCTION", "BUILTIN", "MODULE", "CLASS", "CLOSURE", "NONE", "BOOL")


class _Unusual(Exception):
    """The guard stays Dynamo's."""


def _is_literal(value: object) -> bool:
    """Whether equality tells it from every other value of its type."""
    if type(value) is tuple:
        return all(type(item) is int for item in value)
    return type(value) in (int, str, torch.dtype) or (type(value) is float and abs(value) > 0)


class _Program:
    """Each expression is computed once, into a variable."""

    def __init__(self, guards: Guards) -> None:
        self.for_tensors = guards.for_tensors
        self.constants: dict[str, Any] = {"G": guards.globals}
        self.values: dict[str, Any] = {"root": guards.locals["self"]}  # as they are now
        self.variables = dict[str, str]()
        self.lines: dict[str, None] = {}
        self.tensors: dict[int, str] = {}  # by id

    def constant(self, value: object) -> str:
        self.constants[name := f"c{id(value)}"] = value
        return name

    def evaluate(self, text: str) -> Any:
        try:
            return eval(text, self.constants, self.values)
        except Exception as error:
            raise _Unusual from error

    def _text(self, node: ast.expr) -> str:
        match node:
            case ast.Constant():
                return ast.unparse(node)
            case ast.Name("G"):
                return "G"
            case ast.Subscript(ast.Name("L"), ast.Constant("self")):
                return "root"
            case ast.Call(ast.Name("dict"), [ast.Attribute(_, "__dict__") as attributes], []):
                return self._text(attributes)
            case ast.Attribute(base, name):
                text = self._attribute(self._text(base), name)
            case ast.Subscript(base, key):
                table = self._text(base)
                if type(self.evaluate(table)) not in (
                    *_TABLES,
                    tuple,
                    list,
                ):  # might insert the key
                    raise _Unusual
                text = f"{table}[{self._text(key)}]"
            case ast.Call(function, arguments, []) if ast.unparse(function) in _READERS:
                text = f"{ast.unparse(function)}({', '.join(map(self._text, arguments))})"
            case _:
                raise _Unusual
        return self._assign(text)

    def _attribute(self, owner: str, name: str) -> str:
        """As Dynamo does, it looks in a module's dict, since a class with `__getattr__` is slow."""
        value = self.evaluate(owner)
        if isinstance(value, nn.Module) and name in vars(value):
            kind = type(value)
            is_plain = kind.__getattribute__ is object.__getattribute__
            if is_plain and not inspect.isdatadescriptor(inspect.getattr_static(kind, name, None)):
                return f"{self._assign(f'{owner}.__dict__')}[{name!r}]"
        return f"{owner}.{name}"

    def _assign(self, text: str) -> str:
        if text not in self.variables:
            name = f"v{len(self.values)}"
            self.values[name] = self.evaluate(text)
            self.variables[text] = name
            self.lines[f"{name} = {text}"] = None
        return self.variables[text]

    def variable(self, expression: str) -> str:
        try:
            name = self._text(ast.parse(expression, mode="eval").body)
        except SyntaxError as error:
            raise _Unusual from error
        if name not in self.values:
            raise _Unusual
        return name

    def require(self, condition: str) -> None:
        if self.evaluate(condition) is not True:
            raise _Unusual
        self.lines[f"if not ({condition}): return False"] = None

    def require_keys(self, x: str) -> None:
        table = self.values[x]
        if type(table) not in _DICTS or not all(type(key) is str for key in table):
            raise _Unusual
        self.require(
            f"type({x}) is {self.constant(type(table))} and [*{x}] == {self.constant([*table])}"
        )

    def _condition(self, guard: Guard, x: str) -> str:
        value, kind, options = self.values[x], guard.kind.removesuffix("_MATCH"), guard.options
        is_same_type = f"type({x}) is {self.constant(type(value))}"
        if kind == "TYPE":
            return is_same_type
        if kind == "CLOSURE" and type(value) is FunctionType:
            return f"{x}.__code__ is {self.constant(value.__code__)}"
        if kind in (*_BY_IDENTITY, "CONSTANT") and isinstance(value, _LASTING):
            return f"{x} is {self.constant(value)}"
        if kind in ("CONSTANT", "EQUALS") and _is_literal(value):
            return f"{is_same_type} and {x} == {self.constant(value)}"
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT":
            return f"not {x}"
        if kind == "SEQUENCE_LENGTH" and type(value) in (tuple, list, *_DICTS):
            return f"{is_same_type} and len({x}) == {len(value)}"
        if kind == "DUPLICATE_INPUT":
            return f"{x} is {self.variable(options['source_b'])}"
        if kind == "NOT_PRESENT_IN_GENERIC_DICT":
            return f"{options['attr']!r} not in {self._assign(f'{x}.__dict__')}"
        is_lookup = kind in ("DICT_CONTAINS", "DICT_NOT_CONTAINS") and type(value) in _TABLES
        if is_lookup and type(key := options["key"]) is str:
            return f"{key!r} {'in' if key in value else 'not in'} {x}"
        raise _Unusual

    def take(self, guard: Guard) -> bool:
        """Whether the function now checks all that the guard would."""
        try:
            x = self.variable(guard.name)
            value = self.values[x]
            if guard.kind == "DICT_KEYS_MATCH":
                self.require_keys(x)
            elif guard.is_static and type(value) in PLAIN_TYPES and id(value) not in self.tensors:
                self.tensors[id(value)] = x
            else:
                self.require(self._condition(guard, x))
        except _Unusual:
            return False
        return True

    def finish(self) -> Callable[[Any], bool]:
        """The function of the module. Nothing holds the module or its tensors afterwards."""
        tensors = list(self.tensors.values())
        match = self.for_tensors([self.values[name] for name in tensors])
        body = [*self.lines, f"return {self.constant(match)}({', '.join(tensors)})"]
        lines = ["def check(root):", " try:", *(f"  {line}" for line in body)]
        source = "\n".join([*lines, " except Exception:", "  return False"])
        names = {n: self.constants[n] for n in self.constants.keys() & re.findall(r"\w+", source)}
        exec(compile(source, "<normfuse guards>", "exec"), names)
        self.values.clear()
        self.constants.clear()
        check: Callable[[Any], bool] = names.pop("check")
        return check


def _is_needless(guard: Guard, guards: Guards) -> bool:
    if _OURS.match(guard.name) or guard.is_idle:
        return True
    # Each of our forwards has code of its own, which has a guard, and never changes its cells.
    cell = _CELL.fullmatch(guard.name)
    function = getattr(guards.evaluate(cell[1]), "__func__", None) if cell else None
    return function is not None and getattr(function, "normfuse_plain", None) is function


def lighten(guards: Guards) -> None:
    """Changes the guards of the frame in compilation."""
    for guard in guards.all():
        if _is_needless(guard, guards):
            guards.remove(guard)
    needed = guards.all()
    anchor = next((g for g in needed if (g.name, g.kind) == (_ROOT, "TYPE_MATCH")), None)
    if anchor is None:
        return
    program = _Program(guards)
    taken = {guard for guard in needed if guard is not anchor and program.take(guard)}
    try:
        # Where the order of keys counts, Dynamo's tree checks their number without a guard.
        for name in guards.ordered():
            if any(name in guard.name for guard in taken):
                program.require_keys(program.variable(name))
    except _Unusual:
        return
    # Dynamo trusts its guards on a value before it looks inside. Ours comes first only for `self`.
    rest = [guard.name for guard in needed if guard not in taken and _ROOT not in guard.name]
    for guard in taken:
        if not any(guard.name in name for name in rest):
            guards.remove(guard)
    guards.add(anchor, functools.cache(program.finish))
