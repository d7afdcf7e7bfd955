"""A 5×5 convolution with "same" padding, as a product of spectra.

Between the CNN's 32 and 64 channels that takes about a quarter of the arithmetic of sliding the filters.
The images are so small that the Fourier transforms are fastest as products with a matrix, an axis at a time.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_TAPS = 5
_REACH = _TAPS // 2


class _Transform:
    """A complex matrix for each of the first two axes of a real tensor."""

    def __init__(self, down: Tensor, across: Tensor) -> None:
        # On the real side, a complex row is quicker as two real ones.
        self.down = torch.cat([down.real, down.imag]).float()
        self.up = torch.cat([down.real, -down.imag]).T.float()
        self.across = across.to(torch.complex64).expand(len(down), -1, -1)

    def __call__(self, x: Tensor) -> Tensor:
        """From [height, width, a, b] to [frequencies, a, b]."""
        real, imaginary = (self.down @ x.flatten(1)).view(2, len(self.across), x.shape[1], -1)
        return self.across.bmm(torch.complex(real, imaginary)).view(-1, *x.shape[2:])

    def transposed(self, spectrum: Tensor) -> Tensor:
        columns = self.across.mT.bmm(spectrum.view(*self.across.shape[:2], -1)).flatten(1).numpy()
        # NumPy parts them in less than half of torch's time.
        parts = torch.from_numpy(np.concatenate([columns.real, columns.imag]))
        return (self.up @ parts).view(len(self.up), -1, *spectrum.shape[1:])


class SpectralConvolution:
    """Images are [height, width, rows, channels]."""

    def __init__(self, height: int, width: int) -> None:
        # The transform wraps around, so one margin of zeros serves both edges.
        tall, wide = height + _REACH + height % 2, width + _REACH
        # Half of a real image's spectrum mirrors the rest: exactly half, at frequencies of ½, 1½, 2½ and so on.
        # With those, what wraps around changes its sign, and it is only zeros.
        vertical, horizontal = (torch.arange(tall // 2).double() + 0.5) / tall, torch.arange(wide).double() / wide
        down, across = _waves(vertical, torch.arange(height)), _waves(horizontal, torch.arange(width))
        offsets = _REACH - torch.arange(_TAPS)
        self.of_input = _Transform(down, across)
        self.of_filter = _Transform(_waves(vertical, offsets), _waves(horizontal, offsets))
        # Transposed, this is the inverse transform.
        self.of_output = _Transform(down.conj() * 2 / (tall * wide), across.conj())

    def __call__(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        """The output, and a function from its gradient to those of `x` and `weight`."""
        inputs, filters = self.of_input(x), self.of_filter(weight.permute(2, 3, 1, 0))

        def backward(error: Tensor) -> tuple[Tensor, Tensor]:
            errors = self.of_output(error)
            by_weight = self.of_filter.transposed(inputs.mT.bmm(errors)).permute(3, 2, 0, 1)
            return self.of_input.transposed(errors.bmm(filters.mT)), by_weight

        return self.of_output.transposed(inputs.bmm(filters)), backward


def _waves(frequencies: Tensor, places: Tensor) -> Tensor:
    """The Fourier matrix."""
    return torch.exp(-2j * math.pi * torch.outer(frequencies, places))
