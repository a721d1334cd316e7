"""Where Dynamo's tracing differs from Python. These changes hold for one compilation of `fuse`."""

from normfuse.torch._corrections import caches, functions, objects, symbols
from normfuse.torch._corrections.registry import Corrections

__all__ = ["Corrections", "caches", "functions", "objects", "symbols"]
