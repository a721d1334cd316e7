"""A fused forward must read, compare and change Python's objects and numbers as Python does."""

import collections
import enum
import functools
import itertools
import os
import types
from typing import Any

import numpy as np
import pytest
import torch
from normfuse.torch import fuse
from support import assert_close, chains, module_with
from torch import Tensor, nn


class Level(enum.Enum):
    LOW = 1
    HIGH = 3


class Plain:
    def __init__(self) -> None:
        self.value = 1

    @functools.cached_property
    def table(self) -> Tensor:
        return torch.randn(6)


class Sized:
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length


def model_of(body: str, names: dict[str, Any]) -> nn.Module:
    """`body` computes `factor`, and has `names` as its globals."""
    lines = [*body.splitlines(), "return (x * factor).tanh().softmax(-1)"]
    exec("\n    ".join(["def forward(m, x):", *lines]), names)
    return module_with(names["forward"])


def fresh_names() -> dict[str, Any]:
    names = {"np": np, "os": os, "torch": torch, "itertools": itertools}
    names |= {
        "Level": Level,
        "Plain": Plain,
        "Sized": Sized,
        "cache": functools.cache,
        **vars(collections),
    }
    own = {"Kind": type("Kind", (), {}), "package": types.ModuleType("package"), "f": lambda: 0}
    return names | own | {"__name__": __name__}


def handled(expression: str) -> str:
    return f"try: factor = {expression}\nexcept (AttributeError, KeyError): factor = 1"


# What comes before the first call, the forward's code, and what comes after the second call.
STATES = {
    "a class's number": ("Kind.a = 1.0", "factor = Kind.a", "Kind.a = 3.0"),
    "its own class's": ("type(m).a = 1", "factor = type(m).a", "type(m).a = 3"),
    "a class's enum": ("Kind.a = Level.LOW", "factor = Kind.a.value", "Kind.a = Level.HIGH"),
    "a class's list": ("Kind.a = [1, 2]", "factor = Kind.a[0]", "Kind.a.reverse()"),
    "a class method": (
        "Kind.a = classmethod(lambda _: 1)",
        "factor = Kind.a()",
        "Kind.a = classmethod(lambda _: 3)",
    ),
    "a property": (
        "Kind.a = property(lambda _: 1); m.a = Kind()",
        "factor = m.a.a",
        "Kind.a = property(lambda _: 3)",
    ),
    "a cached property": ("m.a = Plain()", "factor = m.a.table", "m.a.table.mul_(2)"),
    "absent from a package": ("", "factor = getattr(package, 'a', 1)", "package.a = 3"),
    "absent from a function": ("", "factor = getattr(f, 'a', 1)", "f.a = 3"),
    "handled for a package": ("", handled("package.a"), "package.a = 3"),
    "handled for a class": ("", handled("Kind.a"), "Kind.a = 3"),
    "handled for an object": ("m.a = Plain()", handled("m.a.b"), "m.a.b = 3"),
    "handled for getattr": ("m.a = Plain()", handled("getattr(m.a, 'b')"), "m.a.b = 3"),
    "a handled key": ("m.a = {}", handled("m.a['b']"), "m.a['b'] = 3"),
    "a key of a mapping": ("m.a = ChainMap()", "factor = m.a.get('b', 1)", "m.a['b'] = 3"),
    "set and deleted": (
        "Kind.a = 1; m.a = Kind()",
        "factor = m.a.a\nm.a.a = 5\nfactor += m.a.a\ndel m.a.a",
        "Kind.a = 2",
    ),
    "a buffer that is assigned": (
        "m.register_buffer('a', torch.ones(6))",
        "factor = m.a = m.a * 2",
        "",
    ),
    "a cached draw": (
        "m.a = cache(lambda g=np.random.default_rng(0): torch.tensor(g.random(6)).float())",
        "factor = m.a()",
        "m.a.cache_clear()",
    ),
    "a cached reading of what the forward has set": (
        "Kind.a, Kind.b = 1, 2; m.a = cache(lambda: Kind.a)",
        "Kind.a = Kind.b\nfactor = m.a()",
        "Kind.b = 3; m.a.cache_clear()",
    ),
    "a variable's presence": (
        "os.environ.pop('NORMFUSE_TEST_FLAG', None)",
        "factor = 1 + ('NORMFUSE_TEST_FLAG' in os.environ)",
        "os.environ['NORMFUSE_TEST_FLAG'] = ''",
    ),
    "an array": ("m.a = np.ones(2)", "m.a += 1\nfactor = float(m.a[0])", ""),
    "a generator": ("m.a = (i for i in itertools.count(1))", "factor = next(m.a)", ""),
    "a ring": ("m.a = deque(maxlen=2)", "m.a.append(x.mean())\nfactor = sum(m.a)", ""),
    "a reordered dict": (
        "m.a = OrderedDict(a=1, b=2, c=3)",
        "m.a.move_to_end(next(iter(m.a)))\nfactor = next(iter(m.a.values()))",
        "",
    ),
    "objects become one": ("m.a, m.b = Plain(), Plain()", "factor = 1 + (m.a is m.b)", "m.a = m.b"),
    "and so equal": ("m.a, m.b = Plain(), Plain()", "factor = 1 + (m.a == m.b)", "m.a = m.b"),
    "modules become one": (
        "m.a, m.b = torch.nn.ReLU(), torch.nn.ReLU()",
        "factor = 1 + (m.a is not m.b)",
        "m.a = m.b",
    ),
    "an object joins a list": (
        "m.a, m.b = Plain(), [Plain(), Plain()]",
        "factor = 1 + (m.a in m.b)",
        "m.b[1] = m.a",
    ),
    "a module joins a list": (
        "m.a, m.b = torch.nn.ReLU(), [torch.nn.ReLU()]",
        "factor = 1 + (m.a not in m.b)",
        "m.b[0] = m.a",
    ),
    "a set shrinks": ("m.a, m.b = Plain(), Plain()", "factor = len({m.a, m.b})", "m.a = m.b"),
    "lists become equal": (
        "m.a, m.b = Plain(), Plain()",
        "factor = 1 + ([m.a] == [m.b])",
        "m.a = m.b",
    ),
    "a module's text": ("m.a = torch.nn.Dropout(0.1)", "factor = len(str(m.a))", "m.a.p = 0.25"),
    "a changed list has two names": (
        "m.a, m.b = [], []",
        "m.a.append(1)\nfactor = 1 + len(m.b)",
        "m.a.clear(); m.b = m.a",
    ),
    "a changed object has two names": (
        "m.a, m.b = Plain(), Plain()",
        "m.a.value += 1\nfactor = m.b.value",
        "m.a.value = 1; m.b = m.a",
    ),
}


@pytest.mark.parametrize("name", STATES)
def test_state(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("NORMFUSE_TEST_FLAG", "")  # so that it is removed again
    before, body, between = STATES[name]
    x, results = torch.randn(4, 6), []
    for prepare in (fuse, lambda model: model):
        model = prepare(model_of(body, names := fresh_names()))
        torch.manual_seed(0)
        found = []
        for code in (before, "", between, ""):
            exec(code, names, {"m": model})
            found.append(model(x))
        results.append(torch.stack(found))
    assert not torch.equal(results[1][0], results[1][2])
    assert_close(*results)


@pytest.mark.parametrize(
    "body",
    [
        "factor = 1 + (torch.nn.functional.dropout(x, 0.5, False) is x)",
        "factor = 1 + (torch.nn.functional.dropout(x, p=0.0, training=True) is x)",
        "factor = 1 + torch.dropout(x[:, ::2], 0.5, False).stride(1)",
        "factor = 1 + torch.compiler.is_exporting()",
        "y = x * 2\ny.detach_()\nfactor = 1 + y.requires_grad",
        "y = x * 2\ntorch.detach_(y)\nfactor = 1 + y.requires_grad",
    ],
)
def test_what_a_forward_learns_from_pytorch(body: str) -> None:
    x = torch.randn(4, 6, requires_grad=True)
    assert_close(fuse(model_of(body, fresh_names()))(x), model_of(body, fresh_names())(x))


@pytest.mark.parametrize(
    "body",
    [
        "factor = 2 if Sized(m.number - 2) else 1",
        "factor = 2 if not Sized(m.number - 2) else 1",
        "factor = 1 + ((m.number > 3) is True)",
        "factor = 1 + ((m.number == 4) is not False)",
        "match m.number > 3:\n    case True: factor = 2\n    case _: factor = 1",
        "factor = 1 + (torch.nn.functional.dropout(x, m.number / 8, False) is x)",
        "factor = 2 if m.number in (4, 5) else 1",
        "factor = 2 if m.number not in range(4, 6) else 1",
        "factor = {'4': 2, '05': 3}.get(f'{m.number}', 1)",
        "factor = {'4': 2, '05': 3}.get(f'{m.number:02d}', 1)",
    ],
)
def test_a_number_that_varies(body: str) -> None:
    fused, plain = fuse(model_of(body, fresh_names())), model_of(body, fresh_names())
    x, ran = torch.randn(4, 6), []
    for number in (2, 3, 4, 5, 2, 6):
        fused.number = plain.number = number
        assert_close(fused(x), plain(x))
        ran += chains(fused)
    assert ran
