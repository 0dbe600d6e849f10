"""Views of the arrays of other libraries, and safetensors files."""

import gc
import pickle
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import fuse8


class OnlyDLPack:
    """As an array of a library that fuse8 does not know."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__ = array.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int32", "int64", "float8_e4m3fn", "bool"])
def test_torch_tensors_travel_without_a_copy(name: str) -> None:
    source = torch.arange(8.0).reshape(4, 2).to(getattr(torch, name))[1:]
    tensor = fuse8.as_tensor(OnlyDLPack(source))
    assert (tensor.address, tensor.shape, tensor.dtype) == (source.data_ptr(), (3, 2), fuse8.as_tensor(source).dtype)
    for back in (tensor.torch(), torch.from_dlpack(tensor)):
        assert (back.data_ptr(), back.dtype, back.shape) == (source.data_ptr(), source.dtype, source.shape)
    assert tensor.numpy().tolist() == source.tolist()
    assert pickle.loads(pickle.dumps(tensor)).torch().tolist() == source.tolist()


def test_a_view_keeps_its_array_alive() -> None:
    array = np.arange(4, dtype=np.float32)
    alive, view = weakref.ref(array), fuse8.as_tensor(OnlyDLPack(array)).numpy()
    assert np.shares_memory(array, view)
    del array
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


def test_what_cannot_be_viewed_is_refused() -> None:
    square = np.zeros((2, 2), np.float32)
    for strided in (square.T, torch.zeros(2, 2).T, OnlyDLPack(square.T), torch.zeros(1).expand(3)):
        with pytest.raises(fuse8.TensorError, match="not dense"):
            fuse8.as_tensor(strided)
    for foreign in (square.astype(">f4"), square.astype(complex), OnlyDLPack(square.astype(complex))):
        with pytest.raises(fuse8.TensorError, match="does not know"):
            fuse8.as_tensor(foreign)
    with pytest.raises(fuse8.TensorError, match="meta"):
        fuse8.as_tensor(torch.zeros(1, device="meta"))


def test_files_keep_types_shapes_and_values(tmp_path: Path) -> None:
    path = tmp_path / "é.safetensors"
    narrow = fuse8.as_tensor(np.array([1.00390625, -2.5])).astype("bf16")
    fuse8.save_tensors({"narrow": narrow, "scalar": np.int64(7), "empty": torch.zeros(0, 3)}, path)
    loaded = fuse8.load_tensors(path)
    assert loaded["narrow"].torch().equal(torch.tensor([1.0, -2.5], dtype=torch.bfloat16))
    assert (loaded["scalar"].shape, loaded["scalar"].torch().item(), loaded["empty"].numpy().shape) == ((), 7, (0, 3))
    view = loaded["scalar"].numpy()
    del loaded
    gc.collect()
    assert view == 7


def test_an_item_keeps_every_digit_of_an_integer() -> None:
    assert fuse8.as_tensor(np.array([2**60 + 1])).item() == 2**60 + 1
