"""Runs a function on several gloo ranks."""

import datetime
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed
import torch.multiprocessing


def _rank(rank: int, size: int, folder: Path, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, timeout = f"file://{folder}/store", datetime.timedelta(minutes=2)
    torch.distributed.init_process_group("gloo", store, timeout, world_size=size, rank=rank)
    torch.save(function(*arguments), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def on_ranks(size: int, function: Callable[..., object], *arguments: Any) -> list[Any]:
    """What the function returns on each rank. Each is a new process."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, Path(folder), function, arguments), size)
        return [torch.load(Path(folder) / f"{rank}.pt") for rank in range(size)]
