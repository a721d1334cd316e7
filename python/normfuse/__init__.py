"""Fused normalization and activation operators on NumPy arrays, tensors and DLPack exports.

    y = normfuse.run(x, [normfuse.group_norm(32, weight, bias), normfuse.silu()])

`normfuse.torch` fuses whole PyTorch models.
"""

from normfuse import _indexed, _native, _pooling, _selections, _steps
from normfuse._backward import backward, explain_backward
from normfuse._errors import Error, InvalidArgumentError, UnsupportedError
from normfuse._indexed import *  # noqa: F403
from normfuse._pooling import *  # noqa: F403
from normfuse._run import Backends, Device, backends, explain, run
from normfuse._selections import *  # noqa: F403
from normfuse._steps import *  # noqa: F403

__version__ = _native.version

__all__ = [
    "Backends",
    "Device",
    "Error",
    "InvalidArgumentError",
    "UnsupportedError",
    "backends",
    "backward",
    "explain",
    "explain_backward",
    "run",
]
__all__ += _steps.__all__
__all__ += _indexed.__all__
__all__ += _pooling.__all__
__all__ += _selections.__all__
