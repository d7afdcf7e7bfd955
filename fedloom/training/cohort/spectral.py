"""A 5×5 convolution as a product of spectra.

Between 32 and 64 channels that takes about a quarter of the arithmetic of sliding the filters.
The images are so small that the Fourier transforms are fastest as products with a matrix, an axis at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedloom.training.cohort.kernels import Backward

_TAPS = 5
_REACH = _TAPS // 2
_LEAST_CHANNELS = 32
_SIDES = range(10, 49)
"""On smaller and larger images the transforms cost what the spectra save."""


def is_faster(input: Tensor, weight: Tensor, padding: Sequence[int]) -> bool:
    """Whether spectra beat torch's convolution, which with AVX-512 is too fast for that."""
    return (
        weight.shape[3:] == (_TAPS, _TAPS)
        and min(weight.shape[1:3]) >= _LEAST_CHANNELS
        and {*padding} == {_REACH}
        and all(side in _SIDES for side in input.shape[3:])
        and input.is_cpu
        and torch.backends.cpu.get_cpu_capability() != "AVX512"
    )


def convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Backward]:
    """The kernel of a convolution with "same" padding, taken a client at a time."""
    convolve = _convolution_for(*input.shape[3:])
    outputs, backwards = zip(*map(convolve, input.permute(0, 3, 4, 1, 2).contiguous(), weight), strict=True)
    output = torch.stack(outputs).permute(0, 3, 4, 1, 2)

    def backward(grad: Tensor) -> dict[str, Tensor]:
        grads = grad.permute(0, 3, 4, 1, 2).contiguous()
        by_input, by_weight = zip(*(each(own) for each, own in zip(backwards, grads, strict=True)), strict=True)
        by_images = torch.stack(by_input).permute(0, 3, 4, 1, 2)
        return {"input": by_images, "weight": torch.stack(by_weight), "bias": grads.sum((1, 2, 3))}

    return output if bias is None else output.add_(bias[:, None, :, None, None]), backward


class _Transform:
    """A complex matrix for each of the first two axes of a real tensor."""

    def __init__(self, down: Tensor, across: Tensor) -> None:
        # On the real side, a complex row is quicker as two real ones.
        self.down = torch.cat([down.real, down.imag]).float()
        self.up = torch.cat([down.real, -down.imag]).T.float()
        self.across = across.to(torch.complex64).expand(len(down), -1, -1)

    def __call__(self, x: Tensor) -> Tensor:
        """The spectrum [frequencies, a, b] of a tensor [height, width, a, b]."""
        real, imaginary = (self.down @ x.flatten(1)).view(2, len(self.across), x.shape[1], -1)
        return self.across.bmm(torch.complex(real, imaginary)).view(-1, *x.shape[2:])

    def transposed(self, spectrum: Tensor) -> Tensor:
        columns = self.across.mT.bmm(spectrum.view(*self.across.shape[:2], -1)).flatten(1).numpy()
        # NumPy parts them in less than half of torch's time.
        parts = torch.from_numpy(np.concatenate([columns.real, columns.imag]))
        return (self.up @ parts).view(len(self.up), -1, *spectrum.shape[1:])


class _Convolution:
    """One client's convolution of images of one size, which are laid out as [height, width, rows, channels]."""

    def __init__(self, height: int, width: int) -> None:
        # The transform wraps around, so one margin of zeros serves both edges.
        tall = height + _REACH + height % 2
        wide = width + _REACH
        # Half of a real image's spectrum mirrors the rest: exactly half, at frequencies of ½, 1½, 2½ and so on.
        # With those, what wraps around changes its sign, and it is only zeros.
        vertical = (torch.arange(tall // 2).double() + 0.5) / tall
        horizontal = torch.arange(wide).double() / wide
        down = _waves(vertical, torch.arange(height))
        across = _waves(horizontal, torch.arange(width))
        offsets = _REACH - torch.arange(_TAPS)
        self.of_input = _Transform(down, across)
        self.of_filter = _Transform(_waves(vertical, offsets), _waves(horizontal, offsets))
        # Transposed, this is the inverse transform.
        self.of_output = _Transform(down.conj() * 2 / (tall * wide), across.conj())

    def __call__(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        """The output, and a function from its gradient to those of `x` and `weight`."""
        inputs = self.of_input(x)
        filters = self.of_filter(weight.permute(2, 3, 1, 0))

        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grads = self.of_output(grad)
            by_weight = self.of_filter.transposed(inputs.mT.bmm(grads)).permute(3, 2, 0, 1)
            return self.of_input.transposed(grads.bmm(filters.mT)), by_weight

        return self.of_output.transposed(inputs.bmm(filters)), backward


_convolution_for = functools.cache(_Convolution)


def _waves(frequencies: Tensor, places: Tensor) -> Tensor:
    """The Fourier matrix."""
    return torch.exp(-2j * math.pi * torch.outer(frequencies, places))
