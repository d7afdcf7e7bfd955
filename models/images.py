"""The layouts in which people keep images."""

from torch import Tensor, nn


class ImageLayout(nn.Module):
    """A layer that gives images as [n, channels, height, width], also if their channels come last or have no axis."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.channels_last = len(input_shape) == 3 and input_shape[-1] < 4
        shape = (1, *input_shape) if len(input_shape) == 2 else input_shape
        self.shape = (shape[-1], *shape[:-1]) if self.channels_last else shape

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if self.channels_last else x.reshape(-1, *self.shape)
