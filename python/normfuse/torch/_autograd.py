"""A chain as one node of autograd's graph, for `functional` and fused models alike.

A step's tensors are slots here: tuples whose first item is an index into a list.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import normfuse as nf
from normfuse import Step, UnsupportedError, _native
from normfuse._backward import GIVEN, WRITE
from normfuse._steps import arrays_of, with_arrays
from normfuse.torch._tensors import TRANSFORMED, allocate, hide_from_dynamo, is_transformed

_KEEP_RECORDS = ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm_training")
_IN_PYTORCH = "run this part by the model that was given to fuse(), or by torch.nn.functional"


def refuse_double_backward() -> None:
    """PyTorch's once_differentiable would drop the second derivative unless dy requires grad."""
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"normfuse has no double backward (create_graph=True); {_IN_PYTORCH}"
        )


def readable(gradient: Tensor) -> Tensor:
    """Some of PyTorch's derivatives give a gradient that is sparse, or lazily zero or negated."""
    if torch._C._functorch.is_legacy_batchedtensor(gradient):
        raise UnsupportedError(
            f"normfuse takes no batch of gradients (is_grads_batched, vectorize); {_IN_PYTORCH}"
        )
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient._is_zerotensor() else gradient.resolve_neg()


def _name_of(step: Step) -> str:
    return str(step._spec[0])


def records_shape(
    shape: tuple[int, ...], steps: Sequence[Step], slots: list[Any] | None
) -> tuple[int, ...] | None:
    """Of the records that would spare backward the statistics of the last step, if it has any."""
    if _name_of(steps[-1]) not in _KEEP_RECORDS:
        return None
    before = [step for step in steps[:-1] if _name_of(step) not in ("store", "save_stats")]
    return _native.output_shape(shape, [*before, nf.compute_stats(steps[-1])], slots)


def _without_running_statistics(name: str, position: int, slot: Any) -> Any:
    return None if name == "batch_norm_training" and position < 2 else slot


def _read_statistics(step: Step) -> list[int]:
    """A later call in training mode would move these, and PyTorch does not tell autograd."""
    return [slot[0] for name, slot in arrays_of(step) if name == "batch_norm"][:2]


def _convolution_gradients(
    step: Step, slots: list[Any], x_slot: int, dy: Tensor, wanted: Collection[int]
) -> dict[int, Tensor]:
    """By slot, from PyTorch's own backward. Autograd converts their dtypes."""
    numbers = (step._spec[4] or step._spec)[2]  # inside allow_tf32, or bare
    stride, padding, output_padding, dilation = (numbers[i : i + 2] for i in range(0, 8, 2))
    factors = [x_slot, *(slot[0] for _, slot in arrays_of(step))]
    x, weight, *bias = (slots[slot] for slot in factors)
    gradients = torch.ops.aten.convolution_backward(
        *((t if t.dim() == 4 else t[None]).to(weight.dtype) for t in (dy, x, weight)),
        bias[0].shape if bias else None,
        *(stride, padding, dilation, True, output_padding, numbers[8]),
        [*(slot in wanted for slot in factors), False][:3],
    )
    found: dict[int, Tensor] = {}
    for slot, gradient in zip(factors, gradients, strict=False):
        if slot in wanted:
            gradient = gradient.view(slots[slot].shape)
            found[slot] = found[slot] + gradient if slot in found else gradient
    return found


class _Output(NamedTuple):
    slot: int
    steps: int  # how many come before it
    inputs: int  # how many it depends on


class Tape:
    """What backward needs of a chain. A convolution must be alone in it, but for a rounding.

    x may be the sum of the tensors in the slots `summands`, which then take its gradient and are
    not kept. The slots in `volatile` will be overwritten, so copies of them are kept.
    """

    def __init__(
        self,
        x: int,
        steps: Sequence[Step],
        y: int,
        summands: Sequence[int] = (),
        volatile: Collection[int] = (),
    ) -> None:
        self.x = x
        self.steps = [with_arrays(step, _without_running_statistics) for step in steps]
        self.volatile = {*volatile, *(slot for step in steps for slot in _read_statistics(step))}
        self.summand_count = len(summands)
        self.outputs: list[_Output] = []
        operands, records = {x: None}, []
        extra = max(len(summands) - 1, 0)
        for position, step in enumerate(self.steps):
            for name, slot in arrays_of(step):
                if name == "store":
                    self.outputs.append(_Output(slot[0], position, len(operands) + extra))
                elif name == "save_stats":
                    records.append(slot[0])
                else:
                    operands[slot[0]] = None
        self.outputs.append(_Output(y, len(steps), len(operands) + extra))
        self.inputs = [*summands, *list(operands)[1:]] if summands else list(operands)
        self.kept = [*operands, *records]
        self.is_convolution = any(n == "conv_transpose2d" for s in steps for n, _ in arrays_of(s))

    def record(self, slots: list[Any], forward: Callable[[list[Any]], None]) -> None:
        """Calls forward(slots), which fills in the outputs, and gives those their history."""
        inputs = [slots[slot] for slot in self.inputs]
        results = _Chain.apply(self, slots, forward, *inputs)  # type: ignore[no-untyped-call]
        for output, result in zip(self.outputs, results, strict=True):
            slots[output.slot] = result

    def gradients(
        self,
        slots: list[Any],
        dtypes: Sequence[torch.dtype],
        given: list[Tensor | None],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """The inputs' gradients. The chain is cut after the last output that has one of its own."""
        results: list[Tensor | None] = [None] * len(needed)
        while given and given[-1] is None:
            given.pop()
        if not given or (dy := given.pop()) is None:
            return results
        if self.is_convolution:
            wanted = {slot for slot, flag in zip(self.inputs, needed, strict=True) if flag}
            found = _convolution_gradients(self.steps[-1], slots, self.x, dy, wanted)
            return [found.get(slot) for slot in self.inputs]

        end = self.outputs[len(given)]
        steps, requests = self.steps[: end.steps], []
        for output, dtype, gradient in zip(self.outputs, dtypes, given, strict=False):
            if gradient is None:
                steps[output.steps] = nf.round_to(dtype)
            else:  # backward looks only at the target's shape and dtype
                steps[output.steps] = nf.store(target := (len(slots),))
                slots.append(gradient.new_empty_strided(gradient.shape, (0,) * gradient.dim()))
                requests.append((GIVEN, target, gradient))
        made: dict[int, Tensor] = {}
        for index in filter(needed.__getitem__, range(end.inputs)):
            slot = self.x if index < self.summand_count else self.inputs[index]
            if slot not in made:
                made[slot] = torch.empty_like(slots[slot])
                requests.append((WRITE, (slot,), made[slot]))
            results[index] = made[slot]
        _native.backward((self.x,), steps, dy, requests, slots)
        return results


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tape: Tape, slots: list[Any], forward: Callable[[list[Any]], None], *inputs: Any
    ) -> tuple[Tensor, ...]:
        forward(slots)
        # Autograd refuses a tensor from inference mode, which PyTorch's own add would not keep.
        ctx.save_for_backward(
            *(
                slots[slot].clone()
                if slot in tape.volatile or slots[slot].is_inference()
                else slots[slot]
                for slot in tape.kept
            )
        )
        outputs = tuple(slots[output.slot] for output in tape.outputs)
        ctx.tape, ctx.slot_count, ctx.dtypes = tape, len(slots), [y.dtype for y in outputs]
        ctx.set_materialize_grads(False)
        if len(outputs) > 1:
            needed = [tensor.requires_grad for tensor in inputs]
            ctx.mark_non_differentiable(
                *(slots[output.slot] for output in tape.outputs if not any(needed[: output.inputs]))
            )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        slots = [None] * ctx.slot_count
        for slot, tensor in zip(ctx.tape.kept, ctx.saved_tensors, strict=True):
            slots[slot] = tensor
        given = [None if gradient is None else readable(gradient) for gradient in gradients]
        needed = ctx.needs_input_grad[3:]
        return (None, None, None, *ctx.tape.gradients(slots, ctx.dtypes, given, needed))


def _needs_gradient(x: Tensor, steps: Sequence[Step]) -> bool:
    if x.requires_grad:
        return True
    for step in steps:
        spec = step._spec
        while spec is not None:
            for operand in spec[1]:
                if getattr(operand, "requires_grad", False):
                    return True
            spec = spec[4]
    return False


def _record(x: Tensor, steps: list[Step], out: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """The steps hold tensors here, and no store."""
    if is_transformed():
        raise UnsupportedError(TRANSFORMED)
    if out is not None and out is not x:
        raise UnsupportedError("autograd can't follow out=, and a tensor requires a gradient")
    slots: list[Any] = [x, None]

    def to_slot(name: str, position: int, operand: Any) -> tuple[int]:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} is given a {type(operand).__name__}, not a tensor")
        slots.append(operand)
        return (len(slots) - 1,)

    if (shape := records_shape(x.shape, steps, None)) is not None:
        steps = [*steps[:-1], nf.save_stats(steps[-1], x.new_empty(shape, dtype=torch.float32))]
    steps = [with_arrays(step, to_slot) for step in steps]

    def forward(slots: list[Any]) -> None:
        slots[1] = _native.run(x, steps, None, allocate, dtype, slots)

    Tape(0, steps, 1, volatile=() if out is None else (0,)).record(slots, forward)
    result: Tensor = slots[1]
    return result if out is None else x.copy_(result)


def run(input: Tensor, steps: list[Step], out: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """As normfuse.run, but autograd follows it."""
    if is_dynamo_compiling():
        return _run_unseen(input, steps, out, dtype)
    if not isinstance(input, Tensor):
        raise TypeError(f"input is a {type(input).__name__}, not a tensor")
    if torch.is_grad_enabled() and _needs_gradient(input, steps):
        return _record(input, steps, out, dtype)
    if out is not None and out.numel() == 0:  # as in PyTorch, an empty `out` takes the shape
        out.resize_(_native.output_shape(input.shape, steps, None))
    result: Tensor = _native.run(input, steps, out, allocate, dtype, None)
    return result


_run_unseen = hide_from_dynamo(run)
