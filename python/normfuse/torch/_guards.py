"""Dynamo's guards, which it checks at every call: those that we do without, and a quicker form.

Dynamo keeps a tree with several objects for each guard, and a model that waits for the host spends
a fifth of its time walking it from cold caches. So the plain guards on the module and on globals
become one flat program for the extension, which is a single guard. Dynamo keeps any other.
"""

import ast
import enum
import functools
import inspect
import itertools
import operator
import re
import sys
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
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

from normfuse import _native
from normfuse.torch._private_dynamo import Guard, Guards
from normfuse.torch._tensors import PLAIN_TYPES

# What our own forward reads while it is traced. Dynamo may reach PyTorch's names through ours.
_OURS = re.compile(
    r"G\['__import_normfuse_dot_torch(_dot__(forward|blocks|private|in_dynamo)'\]|'\]\._in_dynamo)"
    r"(?!.*\.(torch|nn|F|math)\b)"
)
_CELL = re.compile(r"(.*\.forward)(\.__func__)?\.__closure__\[\d+\]\.cell_contents(\[\d+\])?")

_ROOT = "L['self']"
_READERS = {"list": list, "dict.keys": dict.keys}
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


class _Op(enum.IntEnum):
    """As in the extension's guards.c. Those before IS make a variable. An exception fails."""

    ATTRIBUTE = 0
    OWN_ATTRIBUTE = 1
    ITEM = 2
    CALL = 3
    IS = 4
    TYPE_IS = 5
    EQUALS = 6
    IS_EMPTY = 7
    HAS = 8
    LACKS = 9
    HAS_CODE = 10
    OUTPUT = 11


_MEANINGS: dict[_Op, Callable[[Any, Any], Any]] = {
    _Op.ATTRIBUTE: getattr,
    _Op.OWN_ATTRIBUTE: object.__getattribute__,
    _Op.ITEM: operator.getitem,
    _Op.CALL: lambda a, b: b(a),
    _Op.IS: operator.is_,
    _Op.TYPE_IS: lambda a, b: type(a) is b,
    _Op.EQUALS: lambda a, b: type(a) is type(b) and a == b,
    _Op.IS_EMPTY: lambda a, _: not a,
    _Op.HAS: operator.contains,
    _Op.LACKS: lambda a, b: b not in a,
    _Op.HAS_CODE: lambda a, b: a.__code__ is b,
}


class _Program:
    """Each expression is computed once. An operand is a variable's index, or ~ a constant's."""

    def __init__(self, guards: Guards) -> None:
        self.for_tensors, self.globals = guards.for_tensors, guards.globals
        self.constants: list[Any] = []
        self.values: list[Any] = [guards.locals["self"]]  # of the variables, as they are now
        self.operands: dict[int, int] = {}  # by a constant's id
        self.instructions: dict[tuple[_Op, int, int], int] = {}  # with the variable that each makes
        self.tensors: dict[int, int] = {}  # by id
        self.proxies: dict[int, object] = {}  # of each class's attributes, by its id

    def constant(self, value: object) -> int:
        value = sys.intern(value) if type(value) is str else value
        if id(value) not in self.operands:
            self.operands[id(value)] = ~len(self.constants)
            self.constants.append(value)
        return self.operands[id(value)]

    def value(self, operand: int) -> Any:
        return self.constants[~operand] if operand < 0 else self.values[operand]

    def emit(self, op: _Op, a: int, b: int = 0) -> int:
        """Adds an instruction unless it is there. A test must pass now."""
        if op is _Op.IS and a == b:
            return a
        if (op, a, b) not in self.instructions:
            try:
                result = _MEANINGS[op](self.value(a), self.value(b))
            except Exception as error:
                raise _Unusual from error
            if op < _Op.IS:
                self.values.append(result)
            elif result is not True:
                raise _Unusual
            self.instructions[op, a, b] = len(self.values) - 1
        return self.instructions[op, a, b]

    def apply(self, op: _Op, a: int, constant: object) -> int:
        return self.emit(op, a, self.constant(constant))

    def fixed(self, x: int) -> int:
        """Requires this very object. What follows from it is then the same wherever it is met."""
        self.apply(_Op.IS, x, self.value(x))
        return self.constant(self.value(x))

    def _operand(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value):
                return self.constant(value)
            case ast.Name("G"):
                return self.constant(self.globals)
            case ast.Subscript(ast.Name("L"), ast.Constant("self")):
                return 0
            case ast.Call(ast.Name("dict"), [ast.Attribute(_, "__dict__") as attributes], []):
                return self._operand(attributes)
            case ast.Call(ast.Name("type"), [base], []):
                kind = type(self.value(x := self._operand(base)))
                self.apply(_Op.TYPE_IS, x, kind)
                return self.constant(kind)
            case ast.Attribute(base, name):
                return self._attribute(self._operand(base), name)
            case ast.Subscript(base, key):
                return self._item(base, key, (*_TABLES, tuple, list))
            case ast.Call(function, [base], []) if ast.unparse(function) in _READERS:
                return self.apply(_Op.CALL, self._operand(base), _READERS[ast.unparse(function)])
            case ast.Call(ast.Attribute(ast.Name("dict"), "__getitem__"), [base, key], []):
                return self._item(base, key, _DICTS)
            case ast.Call(ast.Attribute(ast.Name("object"), "__getattribute__"), [base, name], []):
                return self.emit(_Op.OWN_ATTRIBUTE, self._operand(base), self._operand(name))
        raise _Unusual

    def _item(self, base: ast.expr, key: ast.expr, kinds: tuple[type, ...]) -> int:
        table = self._operand(base)
        if type(self.value(table)) not in kinds:  # might insert the key
            raise _Unusual
        index = self._operand(key)
        if type(self.value(table)) is tuple and table < 0 and index < 0:
            return self.constant(self.value(table)[self.value(index)])
        return self.emit(_Op.ITEM, table, index)

    def _attribute(self, owner: int, name: str) -> int:
        """As Dynamo does, it looks in a module's dict, since a class with `__getattr__` is slow."""
        value = self.value(owner)
        kind: Any = type(value)
        if kind is FunctionType and name == "__code__":  # to read it would call the audit hooks
            self.apply(_Op.TYPE_IS, owner, FunctionType)
            self.apply(_Op.HAS_CODE, owner, value.__code__)
            return self.constant(value.__code__)
        if isinstance(value, type) and name == "__mro__":
            return self.fixed(self.apply(_Op.ATTRIBUTE, self.fixed(owner), name))
        if isinstance(value, type) and name == "__dict__":
            self.fixed(owner)
            return self.constant(self.proxies.setdefault(id(value), vars(value)))
        if isinstance(value, nn.Module) and kind.__getattribute__ is object.__getattribute__:
            if name == "__dict__":
                return self.apply(_Op.OWN_ATTRIBUTE, owner, name)
            is_hidden = inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
            if name in vars(value) and not is_hidden:
                return self.apply(_Op.ITEM, self._attribute(owner, "__dict__"), name)
        return self.apply(_Op.ATTRIBUTE, owner, name)

    def variable(self, expression: str) -> int:
        try:
            return self._operand(ast.parse(expression, mode="eval").body)
        except (SyntaxError, IndexError) as error:
            raise _Unusual from error

    def require_keys(self, x: int) -> None:
        table = self.value(x)
        if type(table) not in _DICTS or not all(type(key) is str for key in table):
            raise _Unusual
        self.apply(_Op.TYPE_IS, x, type(table))
        if table:
            self.apply(_Op.EQUALS, self.apply(_Op.CALL, x, tuple), tuple(table))
        else:
            self.emit(_Op.IS_EMPTY, x)

    def _require(self, guard: Guard, x: int) -> None:
        value, kind, options = self.value(x), guard.kind.removesuffix("_MATCH"), guard.options
        is_lookup = kind in ("DICT_CONTAINS", "DICT_NOT_CONTAINS") and type(value) in _TABLES
        if kind == "TYPE":
            self.apply(_Op.TYPE_IS, x, type(value))
        elif kind == "CLOSURE" and type(value) is FunctionType:
            self._attribute(x, "__code__")
        elif kind in (*_BY_IDENTITY, "CONSTANT") and isinstance(value, _LASTING):
            self.apply(_Op.IS, x, value)
        elif kind in ("CONSTANT", "EQUALS") and _is_literal(value):
            self.apply(_Op.EQUALS, x, value)
        elif kind == "EMPTY_NN_MODULE_HOOKS_DICT":
            self.emit(_Op.IS_EMPTY, x)
        elif kind == "DICT_KEYS":
            self.require_keys(x)
        elif kind == "SEQUENCE_LENGTH" and type(value) in (tuple, list, *_DICTS):
            self.apply(_Op.TYPE_IS, x, type(value))
            self.apply(_Op.EQUALS, self.apply(_Op.CALL, x, len), len(value))
        elif kind == "DUPLICATE_INPUT":
            self.emit(_Op.IS, x, self.variable(options["source_b"]))
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            self.apply(_Op.LACKS, self._attribute(x, "__dict__"), options["attr"])
        elif is_lookup and type(key := options["key"]) is str:
            self.apply(_Op.HAS if key in value else _Op.LACKS, x, key)
        else:
            raise _Unusual

    def take(self, guard: Guard) -> bool:
        """Whether the program now checks all that the guard would."""
        try:
            x = self.variable(guard.name)
            value = self.value(x)
            if guard.is_static and type(value) in PLAIN_TYPES and id(value) not in self.tensors:
                self.tensors[id(value)] = x
            else:
                self._require(guard, x)
        except _Unusual:
            return False
        return True

    def _by_depth(self, outputs: Iterable[int]) -> Iterator[tuple[_Op, int, int]]:
        """The instructions, breadth first: an object is then on its way from memory while others
        are looked at, and like instructions come together. Its tests still precede any reading.
        """
        depths, numbers = {0: 0}, {0: 0}

        def rank(instruction: tuple[_Op, int, int]) -> tuple[int, bool, _Op]:
            op, a, b = instruction
            return max(depths.get(a, 0), depths.get(b, 0)), op < _Op.IS, op

        for instruction, made in self.instructions.items():
            if instruction[0] < _Op.IS:
                depths[made] = rank(instruction)[0] + 1
        for op, a, b in sorted(self.instructions, key=rank):
            yield op, numbers.get(a, a), numbers.get(b, b)
            if op < _Op.IS:
                numbers[self.instructions[op, a, b]] = len(numbers)
        yield from ((_Op.OUTPUT, numbers.get(x, x), 0) for x in outputs)

    def finish(self) -> Callable[[Any], bool]:
        """The function of the module. Nothing holds the module or its tensors afterwards."""
        tensors = list(self.tensors.values())
        match = self.for_tensors([self.value(x) for x in tensors])
        code = array("i", itertools.chain(*self._by_depth(tensors))).tobytes()
        self.values.clear()
        return functools.partial(_native.check_guards, code, tuple(self.constants), match)


def is_on_our_code(guard: Guard) -> bool:
    return bool(_OURS.match(guard.name))


def is_plain_forward(method: object) -> bool:
    """Whether it is a forward of ours that does only what its class's does."""
    function = getattr(method, "__func__", None)
    return function is not None and getattr(function, "normfuse_plain", None) is function


def _is_needless(guard: Guard, guards: Guards) -> bool:
    if is_on_our_code(guard) or guard.is_idle:
        return True
    # Each of our forwards has code of its own, which has a guard, and never changes its cells.
    cell = _CELL.fullmatch(guard.name)
    return cell is not None and is_plain_forward(guards.evaluate(cell[1]))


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
