"""PyTorch's own functions, where Dynamo takes them to give something else than they do."""

from typing import Any

import torch
import torch.nn.functional as F

from normfuse.torch._corrections.registry import constant, replaces
from normfuse.torch._private import find
from normfuse.torch._private_guards import need

# With the name of the third parameter.
_DROPOUTS = {F.dropout: "training", F.alpha_dropout: "training", torch.dropout: "train"}

# Dynamo would say yes to these. The second keeps MultiheadAttention off its fast path.
_NEVER = (torch.compiler.is_exporting, find("torch.nn.modules.activation:_is_make_fx_tracing"))
_FAST_ATTENTION = find("torch:_native_multi_head_attention")
_NEED_WEIGHTS = 10  # its place among the arguments


def _lacks_weights(args: Any, kwargs: Any) -> bool:
    """The fast attention then gives None for them, and to Dynamo an empty tensor."""
    flag = args[_NEED_WEIGHTS] if len(args) > _NEED_WEIGHTS else kwargs.get("need_weights")
    is_empty = args[0].as_proxy().node.meta["example_value"].numel() == 0
    return bool(is_empty) or (flag is not None and not flag.as_python_constant())


def _is_idle(p: Any, trains: Any) -> bool:
    is_off = trains.is_python_constant() and trains.as_python_constant() is False
    if isinstance(p, need(".variables:SymNodeVariable")):
        return is_off and bool(0 <= p.sym_num <= 1)
    rate = p.as_python_constant() if p.is_python_constant() else None
    return isinstance(rate, int | float) and 0 <= rate <= 1 and (is_off or rate == 0)


@replaces(".variables:TorchInGraphFunctionVariable.call_function")
def _call_function(usual: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """An idle dropout gives its very input, and to older Dynamos a dense copy."""
    if any(function.value is never for never in _NEVER):
        return constant(False)
    if flag := next((name for known, name in _DROPOUTS.items() if known is function.value), None):
        given = dict(zip(("input", "p", flag), args, strict=False)) | kwargs
        x, p, trains = (given.get(name, constant(None)).realize() for name in ("input", "p", flag))
        if type(x) is need(".variables:TensorVariable") and _is_idle(p, trains):
            return x
    result = usual(function, tx, args, kwargs)
    if function.value is _FAST_ATTENTION and _lacks_weights(args, kwargs):
        return need(".variables:TupleVariable")([result.items[0], constant(None)])
    return result
