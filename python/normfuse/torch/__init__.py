"""normfuse for PyTorch: `fuse(model)`, `torch.compile(backend="normfuse")` and `functional`."""

from normfuse.torch import functional
from normfuse.torch._benchmark import Timing, benchmark
from normfuse.torch._forward import Family, State, revive
from normfuse.torch._fuse import _fused, fuse, report, unfuse
from normfuse.torch._report import Entry, Report
from normfuse.torch._sync_batch_norm import SyncBatchNorm

__all__ = [
    "Entry",
    "Report",
    "SyncBatchNorm",
    "Timing",
    "benchmark",
    "functional",
    "fuse",
    "report",
    "unfuse",
]

# Pickles name these, so they must stay here wherever their code moves.
for _pickled in (Family, State, revive, _fused, SyncBatchNorm):
    _pickled.__module__ = __name__
