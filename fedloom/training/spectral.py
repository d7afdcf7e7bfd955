"""A 5×5 convolution with "same" padding, as a product of spectra.

Between the CNN's 32 and 64 channels that takes under a third of the arithmetic of sliding the filters.
The images are so small that the Fourier transforms are fastest as products with a matrix, an axis at a time.
"""

import math

import torch
from torch import Tensor

_TAPS = 5
_REACH = _TAPS // 2


class SpectralConvolution:
    """Images are [height, width, rows, channels]. A spectrum's real and imaginary parts are an axis of two."""

    def __init__(self, height: int, width: int) -> None:
        # The transform wraps around, so one margin of zeros serves both edges.
        tall, wide = height + _REACH, width + _REACH
        # A real image's spectrum is symmetric: half of the vertical frequencies say it all.
        half = tall // 2 + 1
        down, across = _waves(torch.arange(height), tall)[:half], _waves(torch.arange(width), wide)
        offsets = _REACH - torch.arange(_TAPS)
        self.of_filter = _parts(torch.kron(_waves(offsets, tall)[:half], _waves(offsets, wide)))
        self.down = _parts(down)
        self.across = torch.cat([_parts(across), _parts(across * 1j)], 1).expand(half, -1, -1)
        has_twin = 2 * torch.arange(half) % tall != 0
        self.back_up = _parts(down * (1 + has_twin[:, None]) / (tall * wide)).T
        self.signs = torch.tensor([-1.0, 1.0]).view(2, 1, 1)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        height, width, rows, channels = x.shape
        half, outputs = len(self.across), len(weight)
        spectrum = self.across.bmm((self.down @ x.view(height, -1)).view(half, 2 * width, -1))
        spectrum = spectrum.view(-1, 2, rows, channels)
        # At each frequency, a complex product as a real one: [[a, −b], [b, a]] [c; d] = [ac − bd; bc + ad].
        spectrum = torch.cat([spectrum, spectrum.flip(1) * self.signs], 3).flatten(1, 2)
        filters = self.of_filter @ weight.permute(2, 3, 1, 0).reshape(_TAPS**2, -1)
        product = spectrum.bmm(filters.view(-1, 2 * channels, outputs)).view(half, -1, rows * outputs)
        return (self.back_up @ self.across.mT.bmm(product).view(2 * half, -1)).view(height, width, rows, outputs)


def _waves(places: Tensor, period: int) -> Tensor:
    """The Fourier matrix, [frequencies, places]."""
    return torch.exp(-2j * math.pi / period * torch.outer(torch.arange(period), places).double())


def _parts(waves: Tensor) -> Tensor:
    """Each complex row as two real ones."""
    return torch.stack([waves.real, waves.imag], 1).flatten(0, 1).float()
