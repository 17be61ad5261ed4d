"""Convolutions that are faster than the library's on the small feature maps of MEML, on a CPU.

Three quarters of a MEML step is one 3x3 convolution with 256 channels. In fp32, Winograd's
algorithm (Lavin and Gray 2016) makes each 4x4 tile of its output from 36 products for each pair of
channels, where the direct way takes 144. In bf16 it would lose too many digits. The other layers
have so few positions that one matrix product over their patches is fastest.

Each form leaves its output in memory in the order that the next layer reads it, without a copy.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS = (0, 1, -1, 2, -0.5)  # with infinity, where Winograd evaluates. The error stays near 1e-6
LARGEST_MAP = 28  # past this the library is faster
MOST_PATCH_VALUES = 4_000_000  # and in bf16 also past this


class FastConv2d(nn.Conv2d):
    """An `nn.Conv2d` with the same weights and results, for those that `suits` allows."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if type(layer) is not nn.Conv2d or layer.bias is None:
            return False
        square = len(set(layer.kernel_size)) == len(set(layer.stride)) == 1
        return square and (layer.padding, layer.dilation, layer.groups) == ((0, 0), (1, 1), 1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        if not images.is_cpu or images.ndim != 4 or height != width or width > LARGEST_MAP:
            return super().forward(images)
        if torch.is_autocast_enabled("cpu"):
            patch_values = images.numel() * (self.kernel_size[0] / self.stride[0]) ** 2
            if patch_values > MOST_PATCH_VALUES:
                return super().forward(images)
            return self.patch_product(images.permute(0, 2, 3, 1), 1).permute(0, 3, 1, 2)
        maps = images.permute(2, 3, 0, 1)  # (H, W, N, C)
        if self.stride == (1, 1) and self.kernel_size == (3, 3):
            assert self.bias is not None
            return (winograd(maps, self.weight) + self.bias).permute(2, 3, 0, 1)
        return self.patch_product(maps, 0).permute(2, 3, 0, 1)

    def patch_product(self, maps: Tensor, rows: int) -> Tensor:
        """Convolve as one matrix product. Axis `rows` is H, the next is W, and the last is C."""
        window = self.kernel_size[0], self.stride[0]
        pixels = torch.arange(maps.shape[:3].numel()).view(maps.shape[:3])
        windows = pixels.unfold(rows, *window).unfold(rows + 1, *window)  # (..., kernel, kernel)
        patches = maps.reshape(-1, self.in_channels).index_select(0, windows.flatten())
        filters = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(patches.view(*windows.shape[:3], -1), filters, self.bias)


def winograd(maps: Tensor, weight: Tensor) -> Tensor:
    """Convolve (H, W, N, C) with 3x3 filters: evaluate both at points, multiply, interpolate."""
    size, _, count, channels = maps.shape
    rows_in, columns_in, filters, columns_out, rows_out = winograd_matrices(size, maps.dtype)
    points = len(columns_in)
    x = (rows_in @ maps.reshape(size, -1)).view(points, -1, count * channels)
    x = torch.bmm(columns_in, x).view(points**2, -1, channels)  # (points; tiles, image; channel)
    w = (filters @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(points**2, channels, -1)
    y = torch.bmm(x, w).view(points, -1, count * len(weight))
    y = rows_out @ torch.bmm(columns_out, y).view(len(rows_in), -1)
    return y.view(size - 2, size - 2, count, -1)


@functools.cache
def winograd_matrices(size: int, dtype: torch.dtype) -> list[Tensor]:
    """The transforms of the input's rows and columns, of a filter, and of the output's."""
    tile = min(4, size - 2)
    points = tile + 2
    tiles = math.ceil((size - 2) / tile)

    def evaluate(terms: int) -> Tensor:
        """From a polynomial's coefficients to its values at the points."""
        finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)
        return torch.cat([finite[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])

    into = torch.zeros(points, tiles, tiles * tile + 2, dtype=torch.float64)
    back = torch.zeros(tiles * tile, points, tiles, dtype=torch.float64)
    for i in range(tiles):
        into[:, i, i * tile : i * tile + points] = evaluate(points).inverse().T
        back[i * tile : (i + 1) * tile, :, i] = evaluate(tile).T
    into = into[..., :size]
    back = back[: size - 2]
    # The column transforms also move the rows' tile past the columns' point, saving two copies.
    same = torch.eye(tiles, dtype=torch.float64)
    columns_in = torch.einsum("ptx,rs->prtsx", into, same).flatten(3).flatten(0, 2)
    columns_out = torch.einsum("xpt,rs->rxpst", back, same).flatten(2).flatten(0, 1)
    matrices = (
        into.flatten(0, 1),
        columns_in.repeat(points, 1, 1),
        torch.kron(evaluate(3), evaluate(3)),
        columns_out.repeat(points, 1, 1),
        back.flatten(1),
    )
    return [matrix.to(dtype).contiguous() for matrix in matrices]
