"""Seeded random forwards that lean on Python: state, identity, types, hooks, decorators, threads
and autograd functions. Each is built twice from its source, so that the two share nothing."""

import contextlib
import contextvars
import functools
import random
import threading
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from normfuse.torch import fuse
from support import profiled, randomized
from torch import nn

PRELUDE = """
GAIN, events, table = 1.5, [], {"shift": 0.5}
variable, local = contextvars.ContextVar("variable", default=2.0), threading.local()

class Bend(torch.autograd.Function):
    slope = -0.5
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, dy: events.append("back") or dy * Bend.slope)

class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x / 4)
    backward = staticmethod(lambda ctx, dy: dy * ctx.saved_tensors[0] * Bend.slope)

def counted(forward):
    @functools.wraps(forward)
    def wrapper(*args):
        events.append("call")
        return forward(*args)
    return wrapper

def negated(forward):
    return lambda *args: -forward(*args)

def in_thread(function, x):
    results = []
    def work():
        with torch.set_grad_enabled(enabled):
            results.append(function(x))
    enabled, thread = torch.is_grad_enabled(), threading.Thread(target=work)
    thread.start(), thread.join()
    return results[0]

def record_and_double(module, inputs, y):
    events.append(float(y.detach().abs().sum()))
    return y * 2

def shift(module, inputs):
    events.append("before")
    return inputs[0] + 1

def fresh(h, x):
    return h.clone() if h is x else h
"""

# Statements on the value h, with the inputs x and r and the module m.
LINES = (
    *("h = m.norm(h)", "h = m.body(h)", "h = F.gelu(h + r)", "h = (h * m.w).tanh()"),
    *("h = (h * GAIN).sigmoid()", "h = (h + table['shift']).tanh()", "h = F.silu(h * m.scale)"),
    *("h = (h / m.LEVEL).softmax(-1)", "h = F.mish(h * variable.get())"),
    *("h = (h + getattr(local, 'value', 0.25)).relu()", "h = (h * float(m.array[0])).tanh()"),
    "m.calls += 1; h = (h / m.calls).tanh()",
    "m.history.append(h.detach().clone()); h = (h + m.history[0].mean()).tanh()",
    "m.last = h = h * 1",
    "m.total += h.detach().mean(); h = (h - m.total).tanh()",
    *("h = (h * random.random()).tanh()", "h = (h + np.random.rand()).tanh()"),
    "h = (h + torch.rand(6)).tanh()",
    "h = (h * 2).tanh() if r is x else (h + r).sigmoid()",
    "h = fresh(h.contiguous(), h); h += 1; h = h.tanh()",
    "h = fresh(h.float(), x).add(1).mul_(0.5)",
    "h = h + m.norm(h) if type(m.norm) is nn.LayerNorm else h * 2",
    "h = h.tanh() * 2 if type(h) is torch.Tensor else h",
    "h = F.elu(h * 3) if isinstance(m.body[1], nn.GELU) else h - 1",
    "h = h.tanh() + 1 if h.mean() > 0.1 else h.sigmoid() * 2",
    "h = h.tanh() + 1 if h.requires_grad or m.training else h.sigmoid() * 2",
    *("h = (Bend.apply(h * 2) + 1).tanh()", "h = F.gelu(Square.apply(h * 1) - 1)"),
    *("h = in_thread(m.body, h)", "h = m.indirect(h).tanh()"),
    "h = h * 1; h.requires_grad and h.register_hook(lambda g: g * 2); h = F.silu(h)",
    "with torch.no_grad(): g = (h * 2).tanh()\n        h = h * g",
    "with contextlib.suppress(KeyError): h = (h * table['absent']).tanh()",
    "for part in m.body: h = part(h)",
)

# Statements between two calls, on the outer module m and its child.
CHANGES = (
    *("GAIN += 1", "table['shift'] -= 1", "table['absent'] = 0.5", "variable.set(-1.0)"),
    *("local.value = 1.0", "Bend.slope *= 3", "m.scale += 1", "m.child.scale -= 2"),
    *(
        "type(m).LEVEL = 0.3",
        "type(m.child).LEVEL = 4.0",
        "m.array[0] = 2",
        "m.train(not m.training)",
    ),
    *("m.child.norm = nn.RMSNorm(6, 0.1)", "m.body[1] = nn.Tanh()", "m.child.norm.eps = 1.0"),
    *("m.w.data.mul_(2)", "m.child.w.requires_grad_(False)", "m.child.body.append(nn.Softsign())"),
    "handles.append(m.child.norm.register_forward_hook(record_and_double))",
    "handles.append(m.body[0].register_forward_pre_hook(shift))",
    "handles.append(m.child.register_forward_hook(lambda _, i, y: y.mul(-1)))",
    "handles and handles.pop().remove()",
    "m.child.body[0].forward = lambda h: h * 0.5",
)


def draw_source(draw: random.Random) -> str:
    source = PRELUDE
    for name, calls in (("Child", []), ("Parent", ["h = m.child(h, r)"])):
        lines = [*draw.choices(LINES, k=draw.randint(2, 4)), *calls]
        draw.shuffle(lines)
        decorators = draw.choice(
            ["", "", "@counted\n    ", "@negated\n    ", "@counted\n    @negated\n    "]
        )
        source += f"""
class {name}(nn.Module):
    LEVEL = 2.0
    {decorators}def forward(m, x, r):
        h = m.first(x)
        """ + "\n        ".join([*lines, "return h"])
    return source


def equip(module: Any) -> nn.Module:
    module.first, module.norm = nn.Sequential(nn.Softsign(), nn.SiLU()), nn.LayerNorm(6, 0.1)
    module.body = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.BatchNorm1d(6, 0.1))
    module.w, module.total = nn.Parameter(torch.ones(6)), torch.zeros(())
    module.scale, module.calls, module.history, module.array = 0.5, 0, [], np.ones(1)
    module.indirect = lambda h: module.norm(h)
    return randomized(module)


def outcome(seed: int, is_fused: bool) -> list[Any]:
    draw = random.Random(seed)
    modules = (contextlib, contextvars, functools, random, threading, torch)
    scope = {"F": F, "nn": nn, "np": np, "handles": [], "__name__": __name__}
    exec(draw_source(draw), scope := scope | {module.__name__: module for module in modules})
    torch.manual_seed(seed)
    model = scope["m"] = equip(scope["Parent"]())
    model.child = equip(scope["Child"]())
    if is_fused:
        fuse(model)

    seen = []
    for call in range(5):
        for generator in (random.seed, np.random.seed, torch.manual_seed):
            generator(call)
        trains, leaf = draw.random() < 0.6, torch.randn(5, 6, requires_grad=True)
        with torch.set_grad_enabled(trains):
            x = leaf * 1
            r, results = x if draw.random() < 0.3 else leaf.cos(), []
            counts = profiled(lambda: results.append(model(x, r)))  # noqa: B023
            assert (counts["normfuse::chain"] > 0) == is_fused
            # A write that autograd can't see, made before backward, spoils PyTorch's gradients too.
            change = draw.choice(CHANGES)
            exec("" if ".data" in change else change, scope)
            model.zero_grad()
            if results[0].requires_grad:
                results[0].backward(torch.linspace(-1, 1, 30).view(5, 6))
            exec(change if ".data" in change else "", scope)
        state = [
            (m.calls, m.total.clone(), len(m.history), vars(m).get("last"))
            for m in (model, model.child)
        ]
        gradients = [tensor.grad for tensor in (leaf, *model.parameters())]
        events = [len(event) if type(event) is str else event for event in scope["events"]]
        seen.append([results, x, r, state, gradients, [b.clone() for b in model.buffers()], events])
    return seen


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 200))]
)
def test_a_random_forward_does_what_its_python_does(seed: int) -> None:
    expected = outcome(seed, False)
    try:
        torch.testing.assert_close(outcome(seed, True), expected, rtol=2e-3, atol=2e-4)
    except Exception as error:
        error.add_note(draw_source(random.Random(seed)).removeprefix(PRELUDE))
        raise
