"""One eager BF16 training step of a stack of blocks, in a process of its own so that its peak memory can be read.
Prints the bytes that autograd saves, without the params."""

import sys

import torch
from torch import Tensor

from .options import BlockSizes
from .torch_block import Block
from .torch_linear import linear_for


def main(depth: int, sizes: BlockSizes) -> None:
    blocks = [Block(sizes, linear_for("none"), "cpu", torch.bfloat16) for _ in range(depth)]
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    y = torch.randn(sizes.batch, sizes.seq, sizes.hidden, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        for block in blocks:
            y = block.forward(y)
    y.backward(torch.randn_like(y))
    params = {param.data_ptr() for block in blocks for param in block.params.values()}
    print(sum(size for address, size in saved.items() if address not in params))


if __name__ == "__main__":
    main(int(sys.argv[1]), BlockSizes(*map(int, sys.argv[2:])))
