"""A convolution that is faster than the library's on small feature maps, in fp32 on a CPU.

Three quarters of a MEML step is one 3x3 convolution with 256 channels. Winograd's algorithm (Lavin and Gray 2016)
makes each 4x4 tile of its output from 36 products for each pair of channels, where the direct way takes 144. The
strided layers have so few positions that one matrix product over their patches is fastest.

Both forms take square maps and return them in (height, width, image, channel) order in memory, so that one layer's
output is the next one's matrix without a copy.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POINTS = (0, 1, -1, 2, -0.5)  # where the polynomials are evaluated, with infinity. These keep the error near 1e-6
LARGEST_MAP = 28  # past this the library is faster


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
        if not images.is_cpu or height != width or width > LARGEST_MAP:
            return super().forward(images)
        maps = images.permute(2, 3, 0, 1)
        if self.stride == (1, 1) and self.kernel_size == (3, 3):
            maps = winograd(maps, self.weight)
        else:
            maps = patch_product(maps, self.weight, self.stride[0])
        return maps.permute(2, 3, 0, 1) + self.get_parameter("bias")[:, None, None]


def patch_product(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolve `maps` (H, W, N, C) as one product: a row for each patch, a column for each filter."""
    size, _, count, channels = maps.shape
    kernel = weight.shape[-1]
    pixels = torch.arange(size * size * count).view(size, size, count)
    windows = pixels.unfold(0, kernel, stride).unfold(1, kernel, stride)  # (H', W', N, kernel, kernel)
    patches = maps.reshape(-1, channels).index_select(0, windows.flatten())
    return F.linear(patches.view(*windows.shape[:3], -1), weight.permute(0, 2, 3, 1).flatten(1))


def winograd(maps: Tensor, weight: Tensor) -> Tensor:
    """Convolve `maps` (H, W, N, C) with 3x3 filters: evaluate both at some points, multiply, and interpolate."""
    size, _, count, channels = maps.shape
    rows_in, columns_in, filters, columns_out, rows_out = winograd_matrices(size, maps.dtype)
    points = len(columns_in)
    x = (rows_in @ maps.reshape(size, -1)).view(points, -1, count * channels)
    x = torch.bmm(columns_in, x).view(points**2, -1, channels)  # (point, point; tile, tile, image; channel)
    w = (filters @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(points**2, channels, -1)
    y = torch.bmm(x, w).view(points, -1, count * len(weight))
    y = rows_out @ torch.bmm(columns_out, y).view(len(rows_in), -1)
    return y.view(size - 2, size - 2, count, -1)


@functools.cache
def winograd_matrices(size: int, dtype: torch.dtype) -> list[Tensor]:
    """The transforms of the input's rows and columns, of a filter, and back for the output's columns and rows."""
    tile = min(4, size - 2)
    points, tiles = tile + 2, -(-(size - 2) // tile)

    def evaluate(terms: int) -> Tensor:
        finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms)[-1:]])

    into = torch.zeros(points, tiles, tiles * tile + 2, dtype=torch.float64)
    back = torch.zeros(tiles * tile, points, tiles, dtype=torch.float64)
    for i in range(tiles):
        into[:, i, i * tile : i * tile + points] = evaluate(points).inverse().T
        back[i * tile : (i + 1) * tile, :, i] = evaluate(tile).T
    into, back, same = into[..., :size], back[: size - 2], torch.eye(tiles, dtype=torch.float64)
    # The column transforms also move the rows' tile index past the columns' point index, which saves two copies.
    columns_in = torch.einsum("ptx,rs->prtsx", into, same).flatten(3).flatten(0, 2).repeat(points, 1, 1)
    columns_out = torch.einsum("xpt,rs->rxpst", back, same).flatten(2).flatten(0, 1).repeat(points, 1, 1)
    matrices = into.flatten(0, 1), columns_in, torch.kron(evaluate(3), evaluate(3)), columns_out, back.flatten(1)
    return [matrix.to(dtype).contiguous() for matrix in matrices]
