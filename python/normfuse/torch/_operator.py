"""The operators normfuse::chain and normfuse::chain_backward, which compilers and tracers see.

A program is JSON without sizes, so that one serves every shape:

    {"version": 1, "steps": [step, ...], "results": [result, ...]}

A step is [name, slots, numbers, axes, inner step], as in a `Step`. The slots number the operator's
tensors, of which x is the first, and then its results, of which y is the first. A result is
{"dtype": name}; or {"copy": slot}, for a step to update. So the operators write none of their
arguments, and a new kind of step, dtype or result needs no new schema.

y has x's order of axes in memory if it has x's rank, and all else is contiguous. So a compiler may
lay x out as it likes, as Inductor does between convolutions, and need not transpose around us.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import normfuse as nf
from normfuse import Step, UnsupportedError, _native
from normfuse._arrays import FLOATING_DTYPES, dtype_name
from normfuse._steps import arrays_of, with_arrays
from normfuse.torch import _anchors, _autograd, _reference
from normfuse.torch._affine import layout_of
from normfuse.torch._tensors import label, launch, layout

VERSION = 1

# For one program, whose shapes may change at every call.
_MAX_CALLS = 64

_library = torch.library.Library("normfuse", "DEF")  # type: ignore[no-untyped-call]
for _name, _arguments in {
    "chain": "Tensor[] tensors",
    "chain_backward": "Tensor[] kept, Tensor[] gradients, bool[] needed",
}.items():
    torch.library.define(
        f"normfuse::{_name}",
        f"(str program, {_arguments}) -> Tensor[]",
        lib=_library,
        tags=(torch.Tag.flexible_layout,),
    )


def encode(steps: Sequence[Step], results: Sequence[dict[str, Any]]) -> str:
    def plain(spec: tuple[Any, ...]) -> list[Any]:
        name, arrays, numbers, axes, inner = spec
        numbers = [n if isinstance(n, int) else float(n) for n in numbers]
        return [name, [slot and slot[0] for slot in arrays], numbers, axes, inner and plain(inner)]

    program = {"version": VERSION, "steps": [plain(s._spec) for s in steps], "results": results}
    return json.dumps(program, separators=(",", ":"))


def _step(name: str, slots: Any, numbers: Any, axes: Any, inner: Any) -> Step:
    arrays = tuple(None if slot is None else (slot,) for slot in slots)
    return Step(name, arrays, tuple(numbers), axes, inner and _step(*inner))


def _for_shapes(step: Step) -> Step:
    """One that gives the same shape, and needs none of the results."""
    if step._spec[0] in ("dropout", "quantize", "quantize_dynamic"):
        return nf.mul(1.0)
    return with_arrays(step, lambda name, i, slot: None if _autograd.is_updated(name, i) else slot)


class _Program:
    def __init__(self, text: str) -> None:
        program = json.loads(text)
        if program["version"] != VERSION:
            raise UnsupportedError(
                f"the program has version {program['version']}, and this normfuse reads {VERSION}"
            )
        self.steps = [_step(*step) for step in program["steps"]]
        self.results: list[dict[str, Any]] = program["results"]
        self.plain_steps = [
            _for_shapes(_step(*s[4] if s[0] == "save_stats" else s)) for s in program["steps"]
        ]
        self.records = {  # the position of the step that writes each
            slot[0]: position
            for position, step in enumerate(self.steps)
            for name, slot in arrays_of(step)
            if name == "save_stats"
        }
        self.tape = _autograd.Tape(0, self.steps, -1)
        self.tape.needs_anchor = bool(self.steps) and _anchors.reads_result(self.steps[-1], False)
        self.forwards: dict[object, Any] = {}  # prepared calls, by the kind of their tensors
        self.backwards: dict[object, Any] = {}

    def allocate(
        self, tensors: Sequence[Tensor], shape_after: Callable[[int], Sequence[int]]
    ) -> list[Tensor]:
        """The results, given the value's shape after any number of steps."""
        made = []
        for slot, result in enumerate(self.results, len(tensors)):
            if "copy" in result:
                made.append(tensors[result["copy"]].clone(memory_format=torch.contiguous_format))
                continue
            position = self.records.get(slot, len(self.steps))
            shape = shape_after(position)
            if slot in self.records:
                shape = _records_shape(self.plain_steps[position], shape)
            is_like_x = slot == len(tensors) and len(shape) == tensors[0].dim()
            order = tensors[0].dim_order() if is_like_x else range(len(shape))
            dtype, device = getattr(torch, result["dtype"]), tensors[0].device
            made.append(torch.empty_permuted(shape, list(order), dtype=dtype, device=device))
        return made


_decode = functools.lru_cache(1024)(_Program)


def _records_shape(norm: Step, shape: Sequence[int]) -> list[int]:
    """The library's rule, for sizes that may be symbols."""
    name, _, numbers, axes, _ = norm._spec
    if name in ("layer_norm", "rms_norm"):
        reduced = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
        return [*(size for axis, size in enumerate(shape) if axis not in reduced), 4]
    if name == "cross_entropy":
        return [*(size for axis, size in enumerate(shape) if axis != numbers[0]), 4]
    groups = numbers[0] if name == "group_norm" else shape[1]
    return [groups, 4] if name == "batch_norm_training" else [shape[0], groups, 4]


def _remember(calls: dict[object, Any], key: object, call: Any) -> None:
    if len(calls) >= _MAX_CALLS:
        calls.clear()
    calls[key] = call


def _prepare(program: _Program, count: int, results: list[Tensor]) -> Any:
    """A function of `count` tensors that allocates results like these."""
    slots = range(count, count + len(results))
    fresh = [layout(slot, *layout_of(t)) for slot, t in zip(slots, results, strict=True)]
    call = (label("chain", program.steps), (0,), program.steps, (count,), None)
    inputs = [(slot, slot) for slot in range(count)]
    return _native.Prepared(*call, [None] * slots.stop, inputs, fresh, [], tuple(slots)).run


def _run(text: str, tensors: list[Tensor]) -> list[Tensor]:
    program, x, key = _decode(text), tensors[0], _native.kind_of(tuple(tensors))
    if prepared := program.forwards.get(key):
        return list(prepared(*tensors))
    results = program.allocate(
        tensors, lambda count: _native.output_shape(x.shape, program.plain_steps[:count], tensors)
    )
    arguments = (x, program.steps, results[0], None, None, [*tensors, *results])
    launch("chain", program.steps, _native.run, *arguments)
    if key and not any("copy" in result for result in program.results):
        _remember(program.forwards, key, _prepare(program, len(tensors), results))
    return results


def _run_fake(text: str, tensors: list[Tensor]) -> list[Tensor]:
    dtype_name(tensors[0].dtype, FLOATING_DTYPES)
    for tensor in tensors:
        dtype_name(tensor.dtype)
    program = _decode(text)
    values = _reference.evaluate(tensors[0], program.plain_steps, tensors)
    return program.allocate(tensors, lambda count: values[count].shape)


def _run_backward(
    text: str, kept: list[Tensor], gradients: list[Tensor], needed: list[bool]
) -> list[Tensor]:
    program, kind = _decode(text), _native.kind_of((*kept, *gradients))
    key = (kind, *needed)
    if kind and key not in program.backwards:
        _remember(program.backwards, key, program.tape.prepare(kept, (), gradients, needed))
    with torch.no_grad():
        if prepared := program.backwards.get(key):
            found = prepared(*kept, *gradients)
        else:
            found = program.tape.gradients(kept, (), gradients, needed)
    return [gradient for gradient in found if gradient is not None]


def _run_backward_fake(
    text: str, kept: list[Tensor], gradients: list[Tensor], needed: list[bool]
) -> list[Tensor]:
    return [torch.empty_like(t) for t, wanted in zip(kept, needed, strict=False) if wanted]


def _keep(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    ctx.text, tensors = inputs
    tape, slots = _decode(ctx.text).tape, [*tensors, *output]
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*(slots[slot] for slot in tape.kept), *output[: tape.needs_anchor])
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, given: list[Tensor]) -> tuple[None, list[Tensor | None]]:
    tape, kept, dy = _decode(ctx.text).tape, list(ctx.saved_tensors), given[:1]
    anchor = kept.pop() if tape.needs_anchor else None
    needed = [ctx.needed[slot] for slot in tape.inputs]
    if tape.is_convolution or _autograd.needs_pytorch(dy) or not any(needed):
        found = tape.gradients(kept, (), dy, needed, anchor)
    else:
        made = iter(torch.ops.normfuse.chain_backward(ctx.text, kept, dy, needed))
        found = [next(made) if wanted else None for wanted in needed]
    by_slot = dict(zip(tape.inputs, found, strict=True))
    return None, [by_slot.get(slot) for slot in range(len(ctx.needed))]


def chain(text: str, tensors: list[Tensor]) -> list[Tensor]:
    """Calls normfuse::chain, with a copy of what backward needs and a later call may change."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        copied = _decode(text).tape.find_volatile(tensors)
        tensors = [t.clone() if slot in copied else t for slot, t in enumerate(tensors)]
    results: list[Tensor] = torch.ops.normfuse.chain(text, tensors)
    return results


torch.library.impl("normfuse::chain", "default", _run, lib=_library)
torch.library.impl("normfuse::chain_backward", "default", _run_backward, lib=_library)
torch.library.register_fake("normfuse::chain", _run_fake, lib=_library)
torch.library.register_fake("normfuse::chain_backward", _run_backward_fake, lib=_library)
torch.library.register_autograd("normfuse::chain", _backward, setup_context=_keep, lib=_library)
