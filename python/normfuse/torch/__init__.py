"""normfuse for PyTorch: `fuse(model)`, `torch.compile(backend="normfuse")` and `functional`."""

from normfuse.torch import functional
from normfuse.torch._fuse import _fused, fuse, report
from normfuse.torch._report import Entry, Report
from normfuse.torch._sync_batch_norm import SyncBatchNorm

__all__ = ["Entry", "Report", "SyncBatchNorm", "functional", "fuse", "report"]

# Pickles name these two, so they must stay here wherever their code moves.
_fused.__module__ = SyncBatchNorm.__module__ = __name__
