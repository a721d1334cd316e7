"""Dynamo's guards, which it checks at every call: those that we do without, and a quicker form.

Dynamo keeps a tree with several objects for each guard, and a model that waits for the host spends
a fifth of its time walking it from cold caches. So the plain guards become one flat program for
the extension, which is a single guard. Dynamo keeps any other.
"""

import ast
import contextlib
import enum
import functools
import gc
import inspect
import operator
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import torch
from torch import nn

from normfuse import UnsupportedError, _native
from normfuse.torch import _private, _unguarded
from normfuse.torch._guard_code import Op, assemble
from normfuse.torch._known import is_pytorchs
from normfuse.torch._private_guards import Guard, Guards
from normfuse.torch._tensors import PLAIN_TYPES

# What our own forward reads while it is traced. Dynamo may reach PyTorch's names through ours.
_OURS = re.compile(
    r"G\['__import_normfuse_dot_torch(_dot__(forward|blocks|private|in_dynamo)'\]|'\]\._in_dynamo)"
    r"(?!.*\.(torch|nn|F|math)\b)"
)
_CELL = re.compile(r"(.*\.forward)(\.__func__)?\.__closure__\[\d+\]\.cell_contents(\[\d+\])?")

_FRESH = "___as_tensor("  # a float that varies, as a new tensor
_IMMUTABLE_TYPE = 1 << 8  # among a class's flags
_READERS = {"list": list, "dict.keys": dict.keys}
_DICTS = (dict, OrderedDict)
_TABLES = (*_DICTS, MappingProxyType)

# A guard on an object's identity must not keep it alive, unless it lasts anyway.
_LASTING: tuple[type, ...] = (type, ModuleType, FunctionType, BuiltinFunctionType, CodeType)
_LASTING += (NoneType, bool, enum.Enum)
# Their guards look at their values, or at their very addresses already.
_WITHOUT_IDENTITY = (torch.Tensor, torch.device, int, float, str, tuple, MethodType, *_LASTING)
_BY_IDENTITY = ("ID", "FUNCTION", "BUILTIN", "MODULE", "CLASS", "CLOSURE", "NONE", "BOOL")


class _Unusual(Exception):
    """The guard stays Dynamo's."""


def _is_literal(value: object) -> bool:
    """Whether equality tells it from every other value of its type."""
    if type(value) is tuple:
        return all(type(item) in (int, str, NoneType) for item in value)
    return type(value) in (int, str, torch.dtype) or (type(value) is float and abs(value) > 0)


_MEANINGS: dict[Op, Callable[[Any, Any], Any]] = {
    Op.ATTRIBUTE: getattr,
    Op.OWN_ATTRIBUTE: object.__getattribute__,
    Op.OWN_DICT: lambda a, _: object.__getattribute__(a, "__dict__"),
    Op.ITEM: operator.getitem,
    Op.CALL: lambda a, b: b(a),
    Op.IS: operator.is_,
    Op.IS_UNIQUE: lambda a, _: True,
    Op.TYPE_IS: lambda a, b: type(a) is b,
    Op.EQUALS: lambda a, b: type(a) is type(b) and a == b,
    Op.IS_EMPTY: lambda a, _: not a,
    Op.HAS: operator.contains,
    Op.LACKS: lambda a, b: b not in a,
    Op.HAS_CODE: lambda a, b: a.__code__ is b,
}


def _owners(kind: type, name: str) -> Iterator[type]:
    """The class, and the bases that `super()` may lead to, as far as the method is a function."""
    for base in kind.__mro__:
        method = inspect.getattr_static(base, name, None)
        if type(method) is FunctionType:
            yield base
            if name == "forward" or is_pytorchs(method):  # Dynamo guards a base's forward
                return


class _Program:
    """Each expression is computed once. An operand is a variable's index, or ~ a constant's."""

    def __init__(self, guards: Guards) -> None:
        self.for_tensors, self.globals = guards.for_tensors, guards.globals
        self.constants: list[Any] = []
        self.values: list[Any] = [dict(guards.locals)]  # of the variables, as they are now
        self.operands: dict[int, int] = {}  # by a constant's id
        self.instructions: dict[tuple[Op, int, int], int] = {}  # with the variable that each makes
        self.immutable: set[int] = set()  # the attributes of built-in classes
        self.tensors: dict[int, tuple[int, Any]] = {}  # by id, the variable and its layout
        self.constant(FunctionType)  # the extension expects it first

    def constant(self, value: object) -> int:
        value = sys.intern(value) if type(value) is str else value
        if id(value) not in self.operands:
            self.operands[id(value)] = ~len(self.constants)
            self.constants.append(value)
        return self.operands[id(value)]

    def value(self, operand: int) -> Any:
        return self.constants[~operand] if operand < 0 else self.values[operand]

    def emit(self, op: Op, a: int, b: int = 0) -> int:
        """Adds an instruction unless it is there. A test must pass now."""
        if op is Op.IS and a == b:
            return a
        if (op, a, b) not in self.instructions:
            try:
                result = _MEANINGS[op](self.value(a), self.value(b))
            except Exception as error:
                raise _Unusual from error
            if op < Op.IS:
                self.values.append(result)
            elif result is not True:
                raise _Unusual
            elif a in self.immutable and b < 0:
                return a
            self.instructions[op, a, b] = len(self.values) - 1
        return self.instructions[op, a, b]

    def apply(self, op: Op, a: int, constant: object) -> int:
        return self.emit(op, a, self.constant(constant))

    def fixed(self, x: int) -> int:
        """Requires this very object. What follows from it is then the same wherever it is met."""
        self.apply(Op.IS, x, self.value(x))
        return self.constant(self.value(x))

    def _attributes_of(self, kind: type) -> int:
        """The dict behind a class's `__dict__`, in which it is quicker to look."""
        found = gc.get_referents(vars(kind))
        table = self.constant(found[0] if list(map(type, found)) == [dict] else vars(kind))
        self.immutable |= {table} if kind.__flags__ & _IMMUTABLE_TYPE else set()
        return table

    def _operand(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value):
                return self.constant(value)
            case ast.Name("G"):
                return self.constant(self.globals)
            case ast.Name("L"):
                return 0
            case ast.Call(ast.Name("dict"), [ast.Attribute(_, "__dict__") as attributes], []):
                return self._operand(attributes)
            case ast.Call(ast.Name("type"), [base], []):
                kind = type(self.value(x := self._operand(base)))
                self.apply(Op.TYPE_IS, x, kind)
                return self.constant(kind)
            case ast.Attribute(base, name):
                return self._attribute(self._operand(base), name)
            case ast.Subscript(base, key):
                return self._item(base, key, (*_TABLES, tuple, list))
            case ast.Call(function, [base], []) if ast.unparse(function) in _READERS:
                return self.apply(Op.CALL, self._operand(base), _READERS[ast.unparse(function)])
            case ast.Call(ast.Attribute(ast.Name("dict"), "__getitem__"), [base, key], []):
                return self._item(base, key, _DICTS)
            case ast.Call(ast.Attribute(ast.Name("object"), "__getattribute__"), [base, name], []):
                return self.emit(Op.OWN_ATTRIBUTE, self._operand(base), self._operand(name))
        raise _Unusual

    def _item(self, base: ast.expr, key: ast.expr, kinds: tuple[type, ...]) -> int:
        table = self._operand(base)
        if type(self.value(table)) not in kinds:  # might insert the key
            raise _Unusual
        index = self._operand(key)
        if type(self.value(table)) is tuple and table < 0 and index < 0:
            return self.constant(self.value(table)[self.value(index)])
        return self.emit(Op.ITEM, table, index)

    def _attribute(self, owner: int, name: str) -> int:
        """As Dynamo does, it looks in a module's dict, since a class with `__getattr__` is slow."""
        value = self.value(owner)
        kind: Any = type(value)
        if kind is FunctionType and name == "__code__":  # to read it would call the audit hooks
            self.apply(Op.HAS_CODE, owner, value.__code__)
            return self.constant(value.__code__)
        if isinstance(value, type) and name == "__mro__":
            return self.fixed(self.apply(Op.ATTRIBUTE, self.fixed(owner), name))
        if isinstance(value, type) and name == "__dict__":
            self.fixed(owner)
            return self._attributes_of(value)
        if kind is ModuleType and name in vars(value) and not hasattr(ModuleType, name):
            self.apply(Op.TYPE_IS, self.fixed(owner), kind)
            return self.apply(Op.ITEM, self.constant(vars(value)), name)
        if isinstance(value, torch.Tensor):  # a subclass would run code of its own
            self.apply(Op.TYPE_IS, owner, kind)
        if isinstance(value, nn.Module) and kind.__getattribute__ is object.__getattribute__:
            if name == "__dict__":
                return self.emit(Op.OWN_DICT, owner)
            is_hidden = inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
            if name in vars(value) and not is_hidden:
                return self.apply(Op.ITEM, self._attribute(owner, "__dict__"), name)
        return self.apply(Op.ATTRIBUTE, owner, name)

    def variable(self, expression: str) -> int:
        try:
            return self._operand(ast.parse(expression, mode="eval").body)
        except (SyntaxError, IndexError) as error:
            raise _Unusual from error

    def require_keys(self, x: int) -> None:
        table = self.value(x)
        if type(table) not in _DICTS or not all(type(key) is str for key in table):
            raise _Unusual
        self.apply(Op.TYPE_IS, x, type(table))
        if table:
            self.apply(Op.EQUALS, self.apply(Op.CALL, x, tuple), tuple(table))
        else:
            self.emit(Op.IS_EMPTY, x)

    def _require_absence(self, module: int, name: str) -> None:
        """Of an attribute. To ask the module would raise an exception."""
        kind: Any = type(self.value(module))
        if kind.__getattribute__ is not object.__getattribute__:
            raise _Unusual
        self.apply(Op.TYPE_IS, module, kind)
        owner, attributes = self.constant(kind), self._attribute(module, "__dict__")
        self.apply(Op.IS, self._attribute(owner, "__getattr__"), _private.find_attribute)
        self.apply(Op.IS, self._attribute(owner, "__getattribute__"), object.__getattribute__)
        bases = self.value(self._attribute(owner, "__mro__"))
        tables = list(map(self._attributes_of, bases))
        tables += [self.apply(Op.ITEM, attributes, table) for table in _private.ATTRIBUTE_TABLES]
        for table in (attributes, *tables):
            self.apply(Op.LACKS, table, name)

    def require_methods(self, traced: Collection[str]) -> None:
        """Dynamo takes those of torch.nn's classes for fixed, and tools replace them."""
        for x, module in enumerate(list(self.values)):
            if not isinstance(module, nn.Module):
                continue
            called = (name for name in traced if hasattr(type(module), name))
            helpers = (name for name in called if not hasattr(nn.Module, name))
            for name in (*_private.CALLERS, "forward", *sorted(helpers)):
                for kind in _owners(type(module), name):
                    self._attribute(self._attribute(self.constant(kind), name), "__code__")
            if (name := _private.CALLERS[-1]) in vars(module):  # PyTorch 2.8 traces the class's
                raise UnsupportedError(f"a {type(module).__name__} in it has its own {name}")
            self.apply(Op.LACKS, self.emit(Op.OWN_DICT, x), name)

    def require_distinct(self, names: Collection[str]) -> None:
        """Two objects may be one at a later call. Dynamo rules that out only for tensors.

        It would then show in a change to either, and in `is`, `==`, `in` or a set of them.
        `names` are of further objects, beside those that the program has met.
        """
        for name in names:
            with contextlib.suppress(_Unusual):
                self.variable(name)
        modules = (value for value in self.values if isinstance(value, nn.Module))
        tables = {id(t) for m in modules for t in (vars(m), *_private.tables_of(m))}
        by_class = defaultdict[type, dict[int, int]](dict)
        for x, value in enumerate(self.values):
            if x and id(value) not in tables and not isinstance(value, _WITHOUT_IDENTITY):
                by_class[type(value)].setdefault(id(value), x)
        for alike in by_class.values():
            for x in alike.values() if len(alike) > 1 else ():
                self.emit(Op.IS_UNIQUE, x)

    def require_unguarded(self, names: Collection[str]) -> None:
        readings = [
            (x, read)
            for x, value in enumerate(self.values)
            for read in _unguarded.readings_of(value, names)
        ]
        readings += [(self.constant(x), read) for x, read in _unguarded.readings_of_process(names)]
        for x, read in readings:
            found = self.apply(Op.CALL, x, read)
            self.apply(Op.EQUALS, found, self.value(found))

    def _require(self, guard: Guard, x: int) -> None:
        value, kind, options = self.value(x), guard.kind.removesuffix("_MATCH"), guard.options
        is_lookup = kind in ("DICT_CONTAINS", "DICT_NOT_CONTAINS") and type(value) in _TABLES
        has_length = type(value) in _DICTS or isinstance(value, tuple | list)
        if kind == "TYPE":
            self.apply(Op.TYPE_IS, x, type(value))
        elif kind == "CLOSURE" and type(value) is FunctionType:
            self._attribute(x, "__code__")
        elif kind in (*_BY_IDENTITY, "CONSTANT") and isinstance(value, _LASTING):
            self.apply(Op.IS, x, value)
        elif kind in ("CONSTANT", "EQUALS") and _is_literal(value):
            self.apply(Op.EQUALS, x, value)
        elif kind in ("CONSTANT", "EQUALS") and type(value) is float:  # a zero has a sign
            self.apply(Op.TYPE_IS, x, float)
            self.apply(Op.EQUALS, self.apply(Op.CALL, x, float.hex), value.hex())
        elif kind == "EMPTY_NN_MODULE_HOOKS_DICT":
            self.emit(Op.IS_EMPTY, x)
        elif kind == "DICT_KEYS":
            self.require_keys(x)
        elif kind == "SEQUENCE_LENGTH" and has_length:
            self.apply(Op.TYPE_IS, x, type(value))
            self.apply(Op.EQUALS, self.apply(Op.CALL, x, len), len(value))
        elif kind == "DUPLICATE_INPUT":
            self.emit(Op.IS, x, self.variable(options["source_b"]))
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            self.apply(Op.LACKS, self.emit(Op.OWN_DICT, x), options["attr"])
        elif kind == "HASATTR" and isinstance(value, nn.Module) and "attr" in options:
            require = self._attribute if hasattr(value, options["attr"]) else self._require_absence
            require(x, options["attr"])
        elif is_lookup and type(key := options["key"]) in (str, bytes):
            self.apply(Op.HAS if key in value else Op.LACKS, x, key)
        else:
            raise _Unusual

    def take(self, guard: Guard) -> bool:
        """Whether the program now checks all that the guard would."""
        try:
            x = self.variable(guard.name)
            value = self.value(x)
            if guard.layout and type(value) in PLAIN_TYPES and id(value) not in self.tensors:
                if type(value) is torch.Tensor:  # Dynamo's test would raise for a nested one
                    self.apply(Op.TYPE_IS, x, torch.Tensor)
                    self.apply(Op.IS, self.apply(Op.ATTRIBUTE, x, "is_nested"), False)
                self.tensors[id(value)] = x, guard.layout
            else:
                self._require(guard, x)
        except _Unusual:
            return False
        return True

    def take_order(self, name: str) -> bool:
        """The same for the keys of a dict."""
        try:
            self.require_keys(self.variable(name))
        except _Unusual:
            return False
        return True

    def finish(self) -> Callable[[Any], bool]:
        """The function of the locals. Nothing holds the module or a tensor afterwards."""

        def test_of(tensors: Sequence[int]) -> int:
            layouts = [self.tensors[id(self.value(x))][1] for x in tensors]
            return self.constant(self.for_tensors(list(map(self.value, tensors)), layouts))

        modules = {x for x, value in enumerate(self.values) if isinstance(value, nn.Module)}
        code = assemble(self.instructions, modules, [x for x, _ in self.tensors.values()], test_of)
        self.values.clear()
        return functools.partial(_native.check_guards, code, tuple(self.constants))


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


def lighten(guards: Guards, names: Collection[str], traced: Collection[str]) -> None:
    """Changes those of the frame in compilation. Its code has `names`, and calls `traced`."""
    for guard in guards.all():
        if _is_needless(guard, guards):
            guards.remove(guard)
    needed = guards.all()
    program = _Program(guards)
    # Where the order of keys counts, Dynamo's tree checks their number without a guard.
    ordered = [name for name in guards.ordered() if any(name in guard.name for guard in needed)]
    unusual = [name for name in ordered if not program.take_order(name)]
    usual = [guard for guard in needed if not any(name in guard.name for name in unusual)]
    taken = set(filter(program.take, usual))
    program.require_distinct([*guards.changed(), *(g.name for g in needed if g not in taken)])
    program.require_unguarded(names)
    program.require_methods(traced)
    # If one is left to Dynamo, it needs the others too, to tell that they are distinct.
    tensors = {g for g in needed if g.kind == "TENSOR_MATCH" and not g.name.startswith(_FRESH)}
    if not tensors <= taken:
        taken -= {g for g in tensors if type(guards.evaluate(g.name)) is not nn.Parameter}
    for guard in taken:
        guards.remove(guard)
    guards.add_first(functools.cache(program.finish))
