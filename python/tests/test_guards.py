"""A graph is used again only for a call in which its Python would do the same."""

import enum
import math
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import _frames, fuse
from support import assert_close, chains, fused_copy, module_with, parameter, profiled
from torch import Tensor, nn


class Mode(enum.Enum):
    SOFT = 1
    HARD = 2


class Options(SimpleNamespace):
    def scale(self) -> float:
        return 2.0


def assert_follows(model: nn.Module, *calls: tuple[Any, ...]) -> None:
    """Each call has another result than the one before it, and all are made twice."""
    fused, before = fused_copy(model, strict=True), None
    for arguments in calls * 2:
        expected = model(*arguments)
        assert before is None or not torch.equal(before, expected)
        assert_close(fused(*arguments), before := expected)


def with_method(scale: float) -> Options:
    return Options(scale=lambda: scale)


ARGUMENTS: dict[str, tuple[Callable[[Any], Any], list[Any]]] = {
    "enum": (lambda a: 2 if a is Mode.SOFT else 3, [*Mode]),
    "sign of zero": (lambda a: math.copysign(1, a.zero), [Options(zero=z) for z in (0.0, -0.0)]),
    "type": (lambda a: 2 if type(a) is int else 3, [1, True, 1, 1.0]),
    "length": (len, [[0], [0, 0], (0, 0, 0)]),
    "keys": (lambda a: len(next(iter(a))), [{"a": 0, "bb": 0}, {"bb": 0, "a": 0}]),
    "numbered keys": (lambda a: next(iter(a)), [{1: 0, 2: 0}, {2: 0, 1: 0}]),
    "presence": (lambda a: 2 if "b" in a else 3, [{"a": 0}, {"a": 0, "b": 0}]),
    "method": (lambda a: a.scale(), [Options(), with_method(3.0)]),
    "function": (lambda a: a(), [lambda: 2, lambda: 3]),
    "Python module": (lambda a: 2 if a.tanh is torch.tanh else 3, [torch, F]),
    "size": (lambda a: 2 if len(a) > 3 else 3, [torch.ones(n) for n in (2, 4, 3, 5)]),
    "dtype": (lambda a: a[0].element_size(), [[torch.ones(1)], [torch.ones(1).half()]]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_another_argument_is_noticed(name: str) -> None:
    (read, values), x = ARGUMENTS[name], torch.randn(4, 6)
    model = module_with(lambda m, x, a: F.gelu(x * read(a)))
    assert_follows(model, *((x, value) for value in values))


# How a helper is made from its number, and how a forward reads that.
HELPERS: dict[str, tuple[Callable[[float], Any], Callable[[Any], float]]] = {
    "method": (lambda n: lambda m=None: n, lambda m: m.scale()),
    "static method": (lambda n: staticmethod(lambda: n), lambda m: m.scale()),
    "class method": (lambda n: classmethod(lambda _: n), lambda m: m.scale()),
    "property": (lambda n: property(lambda _: n), lambda m: m.scale),
    "number": (lambda n: n, lambda m: m.scale),
    "inherited": (lambda n: lambda m: n, lambda m: super(type(m), m).scale()),
}


@pytest.mark.parametrize(
    ("name", "place"), [*((n, "class") for n in HELPERS), ("method", "own"), ("number", "own")]
)
def test_a_helper_that_is_replaced_is_noticed(name: str, place: str) -> None:
    (make, read), x = HELPERS[name], torch.randn(4, 6)
    base = type("Base", (nn.Module,), {"scale": make(2.0)})
    model = fuse(type("Own", (base,), {"forward": lambda m, x: F.gelu(x * read(m))})())
    assert_close(model(x), F.gelu(x * 2))
    assert chains(model) == ["mul gelu"]
    (base if place == "class" else model).scale = make(3.0)
    assert_close(model(x), F.gelu(x * 3))


@pytest.mark.parametrize("other", ["argument", "attribute"])
def test_two_tensors_that_become_one_are_noticed(other: str) -> None:
    def forward(m: Any, x: Tensor, r: Tensor) -> Tensor:
        return F.gelu(x * r * (2 if x is r or x is m.kept else 3) + m.kept)

    model, (x, r) = module_with(forward, kept=torch.randn(4, 6)), torch.randn(2, 4, 6)
    fused = fused_copy(model, strict=True)
    fused(x, r), fused(x, r)
    if other == "attribute":
        model.kept = fused.kept = x
    arguments = (x, x if other == "argument" else r)
    assert_close(fused(*arguments), model(*arguments))


DEFAULTS = Options(factor=2.0)


@pytest.mark.parametrize("is_read_first", [False, True])
def test_an_argument_that_was_a_global_too_is_followed(is_read_first: bool) -> None:
    def forward(m: Any, x: Tensor, a: Options) -> Tensor:
        first = a.factor if is_read_first else 1.0
        return F.gelu(x * DEFAULTS.factor + a.factor * first)

    x = torch.randn(4, 6)
    assert_follows(module_with(forward), (x, DEFAULTS), (x, Options(factor=3.0)))


ADDITIONS: dict[str, Callable[[nn.Module], Any]] = {
    "attribute": lambda m: setattr(m, "extra", 1),
    "parameter": lambda m: setattr(m, "extra", parameter(1)),
    "buffer": lambda m: m.register_buffer("extra", torch.ones(1)),
    "child": lambda m: setattr(m, "extra", nn.ReLU()),
    "in the class": lambda m: setattr(type(m), "extra", 1),
    "by __getattr__": lambda m: setattr(type(m), "__getattr__", lambda self, name: 1),
}


@pytest.mark.parametrize("addition", ADDITIONS)
def test_an_attribute_that_was_absent_is_noticed(addition: str) -> None:
    model = fuse(module_with(lambda m, x: F.gelu(x * (2 if hasattr(m, "extra") else 3))))
    x = torch.randn(4, 6)
    for _ in range(2):
        assert_close(model(x), F.gelu(x * 3))
    ADDITIONS[addition](model)
    assert_close(model(x), F.gelu(x * 2))


def test_a_python_modules_attribute_is_followed() -> None:
    settings: Any = ModuleType("settings")
    model, x = fuse(module_with(lambda m, x: F.gelu(x * len(settings.name)))), torch.randn(4, 6)
    for settings.name in ("a", "a", "bb"):
        assert_close(model(x), F.gelu(x * len(settings.name)))


@pytest.fixture
def compilations(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """The class of each module that is compiled."""
    names, convert = [], _frames.Frames.convert

    def note(frames: Any, call: Any, *others: Any) -> Any:
        names.append(type(call.module).__name__)
        return convert(frames, call, *others)

    monkeypatch.setattr(_frames.Frames, "convert", note)
    return names


def test_a_reset_drops_the_graphs(compilations: list[str]) -> None:
    model, x = fuse(module_with(lambda m, x: F.gelu(x * 2))), torch.randn(4, 6)
    model(x), model(x)
    torch.compiler.reset()
    for _ in range(2):
        assert_close(model(x), F.gelu(x * 2))
    assert len(compilations) == 2


class Part(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Tanh() for _ in range(6)))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class OtherPart(Part):
    pass


@pytest.mark.parametrize(("second", "compiled"), [(OtherPart, "Own"), (Part, "Part")])
def test_parts_of_different_classes_share_one_graph(
    second: type, compiled: str, compilations: list[str]
) -> None:
    parts = nn.ModuleList([Part(), second()])
    model, x = module_with(lambda m, x: m.parts[1](m.parts[0](x)), parts=parts), torch.randn(4, 6)
    assert_close(fused_copy(model)(x), model(x))
    assert compilations == [compiled]


def test_a_graph_leaves_out_calls_that_do_nothing() -> None:
    def forward(m: Any, x: Tensor) -> Any:
        square = F.dropout(x @ x.t(), 0.5, False) @ x
        return F.gelu(x * 2), square.reshape(4, -1).transpose(0, 1), x.view(4, 6)

    model, x = module_with(forward), torch.randn(4, 6)
    fused = fused_copy(model)
    for ours, theirs in zip(fused(x), model(x), strict=True):
        assert_close(ours, theirs)
        assert ours is not x and ours.stride() == theirs.stride()
    counts = profiled(lambda: fused(x))
    assert (counts["aten::dropout"], counts["aten::reshape"], chains(fused)) == (0, 0, ["mul gelu"])


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
@pytest.mark.parametrize(
    "convert",
    [Tensor.to_sparse, Tensor.to_sparse_csr, lambda x: torch.nested.nested_tensor([x, x[:2]])],
    ids=["sparse", "compressed", "nested"],
)
def test_a_tensor_without_strides_follows_a_dense_one(convert: Callable[..., Tensor]) -> None:
    x, fused = torch.randn(4, 6), fuse(module_with(lambda m, x, more: (x.sin() + x, more[0] * 2)))
    fused(x, [x])
    y, doubled = fused(x, [convert(x)])
    assert_close(y, x.sin() + x)
    assert_close(doubled[0] if doubled.is_nested else doubled.to_dense(), x * 2)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_is_validated_with_padding_after_training(device: str) -> None:
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    plain = nn.TransformerEncoder(layer, 2).to(device)
    fused, x = fused_copy(plain), torch.randn(2, 3, 8, device=device)
    padding = torch.tensor([[False, False, True], [False] * 3], device=device)
    with torch.enable_grad():
        fused(x, src_key_padding_mask=padding).sum().backward()
    assert chains(fused)
    with torch.no_grad():
        fused.eval()(x.repeat(2, 1, 1))  # some Dynamos then give a frame without operations
        assert_close(*(m.eval()(x, src_key_padding_mask=padding) for m in (fused, plain)))


@pytest.mark.parametrize("rows", [0, 3])
def test_a_lazily_negated_input_in_training(rows: int) -> None:
    plain = module_with(lambda m, z: (z.conj().imag * m.p + z.real).tanh(), p=parameter(4))
    z, found = torch.randn(rows, 4, dtype=torch.cfloat), []
    with torch.enable_grad():
        for model in (fused_copy(plain), plain):
            found += torch.autograd.grad(model(z).sum(), model.p)
    torch.testing.assert_close(*found)
