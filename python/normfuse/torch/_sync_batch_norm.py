"""BatchNorm over the batches of several processes, fused with the activation after it."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

import normfuse as nf
from normfuse import InvalidArgumentError, Step, UnsupportedError
from normfuse.torch import _autograd, _call, _private, _reference
from normfuse.torch._lowering import ACTIVATIONS, LOWERINGS, activation_call
from normfuse.torch._private import BatchNormBase
from normfuse.torch._report import Entry, running
from normfuse.torch._tensors import launch, why_unseen

_ENTRY = Entry("", ("sync_batch_norm",))


def _steps_of(activation: nn.Module | None) -> list[Step]:
    if activation is None:
        return []
    if type(activation) not in ACTIVATIONS:
        known = ", ".join(sorted(kind.__name__ for kind in ACTIVATIONS))
        raise UnsupportedError(f"activation is {activation!r}; it must be an instance of {known}")
    name, arguments = activation_call(activation)
    return LOWERINGS[name](None, **arguments)


def _refuse_to_drop_activation(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "a normfuse SyncBatchNorm would lose its activation in a tool that folds, converts or "
        "quantizes BatchNorms; set its `activation` to None and put that module after it"
    )


class _OwnEps(float):
    """The eps of a norm with an activation. A tool that folds the norm must add it to a tensor."""

    __torch_function__ = classmethod(_refuse_to_drop_activation)  # type: ignore[var-annotated]
    __array_ufunc__ = _refuse_to_drop_activation

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _check_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A tool that replaces the norm must hand its eps to the new one."""
    old = _private.children(parent).get(name)
    if isinstance(old, SyncBatchNorm) and type(getattr(new, "__dict__", {}).get("eps")) is _OwnEps:
        _refuse_to_drop_activation()


@functools.cache
def _watch_replacements() -> None:
    nn.modules.module.register_module_module_registration_hook(_check_replacement)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _gather_records(x: Tensor, norm: Step, group: Any) -> Tensor:
    """The records of all processes' values together. Their counts stay on the device."""
    own: Tensor = nf.run(x, [nf.compute_stats(norm)])
    if not _is_distributed():
        return own
    parts = own.new_empty((dist.get_world_size(group), *own.shape))
    # The first name is that of PyTorch 2.13.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(parts.flatten(0, 1), own, group)
    merged: Tensor = nf.run(parts, [nf.merge_stats()])
    return merged


def _average_in(module: "SyncBatchNorm", records: Tensor) -> None:
    """The cumulative average's momentum is on the device, where no step can take it from."""
    count, mean, _, squares = records.unbind(1)
    assert module.num_batches_tracked is not None
    momentum = (count > 1) / module.num_batches_tracked
    variance = squares / (count - 1).clamp(min=1)
    for old, new in ((module.running_mean, mean), (module.running_var, variance)):
        assert old is not None
        old.data.copy_(old.float().lerp(new, momentum.float()))


class _Sum(torch.autograd.Function):
    """Over the processes, with derivatives of any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        if _is_distributed():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _total(dy, ctx.group), None


def _total(x: Tensor, group: Any) -> Tensor:
    total: Tensor = _Sum.apply(x, group)
    return total


def _in_pytorch(ctx: Any, count: Tensor, x: Tensor, weight: Any, bias: Any) -> list[Tensor]:
    """The forward again, for a backward that is itself differentiated."""
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    centred = x.float() - (_total(x.float().sum(axes), ctx.group) / count).view(shape)
    variance = _total(centred.square().sum(axes), ctx.group) / count
    y = centred * (variance + ctx.eps).rsqrt().view(shape)
    y = y if weight is None else y * weight.view(shape)
    y = y if bias is None else y + bias.view(shape)
    return [_reference.evaluate(y, ctx.after, ())[-1].to(x.dtype)]


class _Synchronized(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, module: "SyncBatchNorm"
    ) -> Tensor:
        ctx.eps, ctx.group = float(module.eps), module.process_group
        ctx.after = _steps_of(module.activation)
        moves = module.track_running_stats and module.momentum is not None
        moved = (module.running_mean, module.running_var) if moves else (None, None)
        norm = nf.batch_norm(*moved, weight, bias, True, module.momentum or 0.0, ctx.eps)
        records = _gather_records(x, norm, ctx.group)
        steps = [nf.use_stats(norm, records), *ctx.after]
        y: Tensor = launch("chain", steps, nf.run, x, steps)
        if module.track_running_stats and module.num_batches_tracked is not None:
            module.num_batches_tracked.add_(1)
        if module.track_running_stats and not moves and module.running_mean is not None:
            _average_in(module, records)
        ctx.save_for_backward(x, weight, bias, records)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Weight and bias get this process's share, which DistributedDataParallel averages."""
        x, weight, bias, records = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        if _autograd.needs_pytorch([dy]) or _private.is_intercepted():
            forward = functools.partial(_in_pytorch, ctx, records[:, 0].clamp(min=1))
            return (*_autograd.differentiate(forward, (x, weight, bias), [dy], needed), None)
        dy = _autograd.readable(dy)
        norm = nf.batch_norm(None, None, weight, bias, True, eps=ctx.eps)
        steps = [nf.use_stats(norm, records), *ctx.after]
        wrt = [
            tensor for tensor, wanted in zip((records, weight, bias), needed, strict=True) if wanted
        ]
        found = iter(launch("chain_backward", steps, nf.backward, x, steps, dy, wrt))
        sums, *affine = (next(found) if wanted else None for wanted in needed)
        if sums is None:
            return (None, *affine, None)
        if _is_distributed():
            dist.all_reduce(sums, group=ctx.group)
        return (*nf.backward(x, steps, dy, [x], given=[(records, sums)]), *affine, None)


class SyncBatchNorm(BatchNormBase):
    """As torch.nn.SyncBatchNorm, followed by `activation`, such as nn.ReLU(), on the CPU or CUDA.

    In training every process of the group must call it, and go back through it, in the same order.
    A process's batch may be empty.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        _steps_of(activation)
        self.process_group = process_group
        self.activation = activation

    @property
    def eps(self) -> float:
        eps = float(vars(self)["eps"])
        if self.activation is None:
            return eps
        _watch_replacements()
        return _OwnEps(eps)

    @eps.setter
    def eps(self, value: float) -> None:
        vars(self)["eps"] = float(value)

    def __getattr__(self, name: str) -> Any:
        # PyTorch's converter asks for this as it puts a plain norm in the place of any BatchNorm.
        if name == "qconfig" and self.activation is not None:
            _refuse_to_drop_activation()
        return super().__getattr__(name)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise InvalidArgumentError(
                f"input is {list(input.shape)}; it must be (N, {self.num_features}, ...)"
            )

    def forward(self, input: Tensor) -> Tensor:
        if is_dynamo_compiling():
            from normfuse.torch import _in_dynamo

            return _in_dynamo.call_unseen(self._normalize, input)  # type: ignore[no-any-return]
        return self._normalize(input)

    def _normalize(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        y = self._train(input) if self.training else self._infer(input)
        running.log.append(_ENTRY)
        return y

    def _infer(self, input: Tensor) -> Tensor:
        own, eps = self.running_mean is None, float(self.eps)
        norm = nf.batch_norm(
            self.running_mean, self.running_var, self.weight, self.bias, own, eps=eps
        )
        return _call.run(input, [norm, *_steps_of(self.activation)])

    def _train(self, input: Tensor) -> Tensor:
        if _private.is_transformed() or _private.is_intercepted():
            raise UnsupportedError(why_unseen())
        is_alone = not _is_distributed() or dist.get_world_size(self.process_group) == 1
        if is_alone and input.numel() == self.num_features:
            raise InvalidArgumentError("training needs more than 1 value per channel")
        y: Tensor = _Synchronized.apply(input, self.weight, self.bias, self)
        return y

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As torch.nn.SyncBatchNorm's: the module, with one of these for each BatchNorm in it.

        They take over the parameters and buffers. A subclass with a forward of its own, which
        would be lost, is an UnsupportedError, and nothing is changed.
        """
        for name, part in module.named_modules():
            if not isinstance(part, BatchNormBase) or isinstance(part, cls):
                continue
            is_plain = type(part).forward in (BatchNormBase.forward, nn.SyncBatchNorm.forward)
            is_lazy = isinstance(part, nn.modules.lazy.LazyModuleMixin)
            if is_lazy or not is_plain:
                reason = "has not been called yet" if is_lazy else "has a forward of its own"
                raise UnsupportedError(f"can't convert {name or 'the module'}: it {reason}")
        return cls._converted(module, process_group)

    @classmethod
    def _converted(cls, module: nn.Module, process_group: Any) -> nn.Module:
        if isinstance(module, cls):
            module.process_group = process_group
        elif isinstance(module, BatchNormBase):
            options = (module.eps, module.momentum, module.affine, module.track_running_stats)
            new = cls(module.num_features, *options, process_group, device="meta")
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(new, name, getattr(module, name))
            return new.train(module.training)
        for name, child in list(_private.children(module).items()):
            if child is not None:
                setattr(module, name, cls._converted(child, process_group))
        return module
