"""The exceptions. Each carries the library's message."""


class Error(RuntimeError):
    """Any failure in normfuse; by itself, a back end that is missing or whose driver failed."""


class InvalidArgumentError(Error, ValueError):
    """An argument breaks a rule. Nothing was written."""


class UnsupportedError(Error, NotImplementedError):
    """A valid request that normfuse can't carry out, such as float64. Nothing was written."""
