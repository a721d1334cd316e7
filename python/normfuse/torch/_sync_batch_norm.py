"""BatchNorm over the batches of several processes, fused with the activation after it."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm

import normfuse as nf
from normfuse import InvalidArgumentError, Step, UnsupportedError
from normfuse.torch import _autograd
from normfuse.torch._lowering import LOWERINGS
from normfuse.torch._tensors import TRANSFORMED, hide_from_dynamo, is_transformed

# Each module's attributes are named as its lowering's arguments.
_ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.LeakyReLU: "leaky_relu",
    **{
        kind: kind.__name__.lower()
        for kind in (
            *(nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.ELU, nn.SELU, nn.Sigmoid, nn.Tanh, nn.GELU),
            *(nn.SiLU, nn.Mish, nn.Softplus, nn.Softsign, nn.Hardsigmoid, nn.Hardswish),
        )
    },
}
_ARGUMENTS = {
    name: [
        key
        for key in inspect.signature(LOWERINGS[name]).parameters
        if key not in ("input", "inplace")
    ]
    for name in _ACTIVATIONS.values()
}


def _steps_of(activation: nn.Module | None) -> list[Step]:
    if activation is None:
        return []
    name = _ACTIVATIONS.get(activation.__class__)
    if name is None:
        known = ", ".join(sorted(kind.__name__ for kind in _ACTIVATIONS))
        raise UnsupportedError(f"activation is {activation!r}; it must be an instance of {known}")
    return LOWERINGS[name](None, *(getattr(activation, key) for key in _ARGUMENTS[name]))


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
    for running, new in ((module.running_mean, mean), (module.running_var, variance)):
        assert running is not None
        running.data.copy_(running.float().lerp(new, momentum.float()))


class _Synchronized(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, module: "SyncBatchNorm"
    ) -> Tensor:
        ctx.eps, ctx.group = module.eps, module.process_group
        ctx.after = _steps_of(module.activation)
        moves = module.track_running_stats and module.momentum is not None
        running = (module.running_mean, module.running_var) if moves else (None, None)
        norm = nf.batch_norm(*running, weight, bias, True, module.momentum or 0.0, module.eps)
        records = _gather_records(x, norm, ctx.group)
        y: Tensor = nf.run(x, [nf.use_stats(norm, records), *ctx.after])
        if module.track_running_stats and module.num_batches_tracked is not None:
            module.num_batches_tracked.add_(1)
        if module.track_running_stats and not moves:
            _average_in(module, records)
        ctx.save_for_backward(x, weight, bias, records)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Weight and bias get this process's share, which DistributedDataParallel averages."""
        _autograd.refuse_double_backward()
        x, weight, bias, records = ctx.saved_tensors
        dy, needed = _autograd.readable(dy), ctx.needs_input_grad[:3]
        norm = nf.batch_norm(None, None, weight, bias, True, eps=ctx.eps)
        steps = [nf.use_stats(norm, records), *ctx.after]
        wrt = [
            tensor for tensor, wanted in zip((records, weight, bias), needed, strict=True) if wanted
        ]
        found = iter(nf.backward(x, steps, dy, wrt))
        sums, *affine = (next(found) if wanted else None for wanted in needed)
        if sums is None:
            return (None, *affine, None)
        if _is_distributed():
            dist.all_reduce(sums, group=ctx.group)
        return (*nf.backward(x, steps, dy, [x], given=[(records, sums)]), *affine, None)


class SyncBatchNorm(_BatchNorm):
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

    def __getattr__(self, name: str) -> Any:
        # PyTorch's converter asks for this as it puts a plain norm in the place of any BatchNorm.
        if name == "qconfig" and self.activation is not None:
            raise UnsupportedError(
                "a normfuse SyncBatchNorm would lose its activation in PyTorch's quantization or "
                "convert_sync_batchnorm; use normfuse.torch.SyncBatchNorm.convert_sync_batchnorm"
            )
        return super().__getattr__(name)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise InvalidArgumentError(
                f"input is {list(input.shape)}; it must be (N, {self.num_features}, ...)"
            )

    def forward(self, input: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return _forward_unseen(self, input)
        self._check_input_dim(input)
        if not self.training:
            running = (self.running_mean, self.running_var)
            own = self.running_mean is None
            norm = nf.batch_norm(*running, self.weight, self.bias, own, eps=self.eps)
            return _autograd.run(input, [norm, *_steps_of(self.activation)], None, None)
        if is_transformed():
            raise UnsupportedError(TRANSFORMED)
        is_alone = not _is_distributed() or dist.get_world_size(self.process_group) == 1
        if is_alone and input.numel() == self.num_features:
            raise InvalidArgumentError("training needs more than 1 value per channel")
        y: Tensor = _Synchronized.apply(input, self.weight, self.bias, self)  # type: ignore[no-untyped-call]
        return y

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As torch.nn.SyncBatchNorm's: the module, with one of these for each BatchNorm in it.

        They take over the parameters and buffers. A subclass with a forward of its own, which
        would be lost, is an UnsupportedError, and nothing is changed.
        """
        for name, part in module.named_modules():
            if not isinstance(part, _BatchNorm) or isinstance(part, cls):
                continue
            # For a fused module, type() would give a class with our forward.
            is_plain = part.__class__.forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
            is_lazy = isinstance(part, nn.modules.lazy.LazyModuleMixin)
            if is_lazy or not is_plain:
                reason = "has not been called yet" if is_lazy else "has a forward of its own"
                raise UnsupportedError(f"can't convert {name or 'the module'}: it {reason}")
        return cls._converted(module, process_group)

    @classmethod
    def _converted(cls, module: nn.Module, process_group: Any) -> nn.Module:
        if isinstance(module, cls):
            module.process_group = process_group
        elif isinstance(module, _BatchNorm):
            options = (module.eps, module.momentum, module.affine, module.track_running_stats)
            new = cls(module.num_features, *options, process_group, device="meta")
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(new, name, getattr(module, name))
            return new.train(module.training)
        for name, child in list(module._modules.items()):
            if child is not None:
                module._modules[name] = cls._converted(child, process_group)
        return module


_forward_unseen = hide_from_dynamo(SyncBatchNorm.forward)
