"""Reads the tensor in a DLPack capsule."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from ._abi import DType

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY = 1

# The code and the bits of each type.
TYPES = {
    DType.I8: (0, 8),
    DType.I16: (0, 16),
    DType.I32: (0, 32),
    DType.I64: (0, 64),
    DType.U8: (1, 8),
    DType.U16: (1, 16),
    DType.U32: (1, 32),
    DType.U64: (1, 64),
    DType.F16: (2, 16),
    DType.F32: (2, 32),
    DType.F64: (2, 64),
    DType.BF16: (4, 16),
    DType.BOOL: (6, 8),
    DType.E4M3: (10, 8),
    DType.E5M2: (12, 8),
    DType.E8M0: (14, 8),
}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def look_into(capsule: object) -> tuple[DLTensor, bool]:
    """The tensor, and whether it is writable. The capsule is not consumed, so it goes on owning the memory."""
    name = _name_of(capsule)
    address = _pointer_of(capsule, name)
    if name == b"dltensor":
        return DLTensor.from_address(address), True
    versioned = _Versioned.from_address(address)
    return versioned.tensor, not versioned.flags & _READ_ONLY
