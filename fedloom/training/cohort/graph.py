"""What a module computes, as a list of kernels."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from fedloom.core.caching import cached_property
from fedloom.training.cohort import channels, kernels
from fedloom.training.cohort.kernels import Kernel

Value = int | str
"""An activation by its number, or one of the module's parameters and buffers by its name."""

INPUT = 0
_PURE = kernels.reshape, kernels.activation, kernels.elementwise, kernels.rowwise


@dataclass(frozen=True)
class Node:
    """One call of a kernel."""

    kernel: Kernel
    inputs: dict[str, Value]
    options: dict[str, Any]
    output: int
    needs: tuple[str, ...]
    """The inputs that are trainable, or that depend on something trainable."""
    shape: tuple[int, ...]
    """The shape of one row of the output."""
    line: str = field(compare=False)
    """Where the model makes this call."""


@dataclass(frozen=True)
class Graph:
    """The operations of a model's forward pass, in order."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    structure: Any
    """How the outputs are nested in the tuples and dicts that the module returns."""
    constants: dict[str, Tensor] = field(compare=False)
    """The frozen parameters and the buffers that do not travel."""

    @cached_property
    def uses(self) -> Counter[Value]:
        return Counter([*(value for node in self.nodes for value in node.inputs.values()), *self.outputs])

    @cached_property
    def preparation(self) -> list[Node]:
        """The nodes that depend on the input rows alone, so that they can run for many steps at once."""
        known: set[Value] = {INPUT, *self.constants}
        for node in self.nodes:
            if node.kernel in _PURE and known.issuperset(node.inputs.values()):
                known.add(node.output)
        return [node for node in self.nodes if node.output in known]

    def reaching(self, outputs: Iterable[int]) -> set[Value]:
        """The values that get a gradient if these outputs do."""
        reached: set[Value] = {*outputs}
        for node in reversed(self.nodes):
            if node.output in reached:
                reached |= {node.inputs[name] for name in node.needs}
        return reached

    def pooling_first(self) -> Self:
        """The graph with max pooling before each ReLU that it followed: the result is the same, for less work."""
        nodes = {node.output: node for node in self.nodes}
        for pool in self.nodes:
            relu = nodes.get(pool.inputs["input"]) if pool.kernel is channels.max_pool2d else None  # type: ignore[arg-type]
            if relu and relu.options.get("name") == "relu" and self.uses[relu.output] == 1:
                nodes[relu.output] = replace(pool, inputs=relu.inputs, output=relu.output)
                nodes[pool.output] = replace(relu, inputs=pool.inputs, output=pool.output, shape=pool.shape)
        return replace(self, nodes=tuple(nodes.values()))

    def dense_layers(self) -> list[tuple[str, str | None]]:
        """Each layer's weight and bias, if the graph is only dense layers with ReLU between, none tied or frozen."""
        nodes = [node for node in self.nodes if node.kernel is not kernels.reshape or node.needs]
        # The others reshape the input, and must form a chain before the first layer.
        given = INPUT
        for node in self.nodes[: len(self.nodes) - len(nodes)]:
            if node.inputs != {"input": given}:
                return []
            given = node.output
        layers = []
        for at, node in enumerate(nodes):
            weights = {name: str(value) for name, value in node.inputs.items() if name != "input"}
            is_right = node.options.get("name") == "relu" if at % 2 else node.kernel is kernels.linear
            is_own = all(name in node.needs and self.uses[value] == 1 for name, value in weights.items())
            if not (is_right and is_own and node.inputs.get("input") == given and len(node.shape) == 1):
                return []
            if weights:
                layers.append((weights["weight"], weights.get("bias")))
            given = node.output
        ends_in_layer = len(nodes) % 2 == 1
        return layers if ends_in_layer and self.outputs == (given,) else []
