"""normfuse for PyTorch: `fuse(model)`, `torch.compile(backend="normfuse")` and `functional`."""

from normfuse.torch import functional
from normfuse.torch._fuse import fuse, report
from normfuse.torch._report import Entry, Report
from normfuse.torch._sync_batch_norm import SyncBatchNorm

__all__ = ["Entry", "Report", "SyncBatchNorm", "functional", "fuse", "report"]
