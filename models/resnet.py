"""He et al. 2016, "Deep Residual Learning for Image Recognition", with the 3×3 stem for small images."""

import functools
from collections.abc import Callable

from torch import Tensor, nn

from fedloom.models.images import ImageLayout

Norm = Callable[[int], nn.Module]


class BasicBlock(nn.Module):
    """Two 3×3 convolutions, added to their input. Where the shape changes, the input passes a 1×1 convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = norm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = norm(outputs)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs))

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu()))
        return (residual + self.shortcut(x)).relu()  # type: ignore[no-any-return]


class ResNet(nn.Module):
    """A residual network for small images.

    Depth 6n + 2 has three stages of n blocks, from 16 channels. Depth 18 has four stages of two, from 64.
    """

    def __init__(self, images: ImageLayout, outputs: int, depth: int, group_norm: bool) -> None:
        super().__init__()
        norm: Norm = functools.partial(nn.GroupNorm, 2) if group_norm else nn.BatchNorm2d
        if depth == 18:
            widths = [64, 128, 256, 512]
            per_stage = 2
        else:
            widths = [16, 32, 64]
            per_stage = (depth - 2) // 6
        self.images = images
        self.conv = nn.Conv2d(images.shape[0], widths[0], 3, padding=1, bias=False)
        self.norm = norm(widths[0])
        each_block = [width for width in widths for _ in range(per_stage)]
        pairs = zip([widths[0], *each_block], each_block, strict=False)
        self.blocks = nn.Sequential(*(BasicBlock(old, new, new // old, norm) for old, new in pairs))
        self.output = nn.Linear(widths[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        features = self.blocks(self.norm(self.conv(self.images(x))).relu())
        outputs: Tensor = self.output(features.mean((2, 3)))
        return outputs
