"""An exception for each status of the C API."""


class Error(Exception):
    """The base of fuse8's own exceptions. An argument of the wrong Python type is a plain TypeError."""


class ArgumentError(Error, ValueError):
    """A malformed argument, or an object that was closed."""


class OptionError(Error, ValueError):
    """An option with a value that it cannot have."""


class SpecError(Error, ValueError):
    """Mistakes in a spec. The message lists them, with their lines."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class FormatError(Error, ValueError):
    """A file is damaged, or of another kind."""


class TensorError(Error, ValueError):
    """A tensor is missing, or has the wrong type, shape or layout."""


class DataError(Error, ValueError):
    """A step met an id, a label, offsets or a page out of range, or a full cache."""


class OrderError(Error, RuntimeError):
    """A call came before another that it needs."""


class UnsupportedError(Error, NotImplementedError):
    """Valid, but not something that this release can do."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the GPU has too little memory."""


class DeviceError(Error, RuntimeError):
    """The GPU is absent or of another kind, a call to it failed, or the ranks have lost contact."""


class InternalError(Error, RuntimeError):
    """A bug in fuse8."""


BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: OptionError,
    3: SpecError,
    4: FileError,
    5: FormatError,
    6: TensorError,
    7: DataError,
    8: OrderError,
    9: UnsupportedError,
    10: OutOfMemoryError,
    11: DeviceError,
    12: InternalError,
}
