"""Training a cohort by running its model's graph forward and backward, with no autograd in the common kernels."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedloom.core.messages import ClientTask, Trained
from fedloom.training.batches import BatchBlock
from fedloom.training.cohort import kernels
from fedloom.training.cohort.deferred import DeferredLinear, PenalizedLinear
from fedloom.training.cohort.graph import INPUT, Graph, Node, Value
from fedloom.training.cohort.losses import AutogradLoss, BlockLoss, loss_for
from fedloom.training.cohort.operations import Unsupported
from fedloom.training.cohort.passes import Passes
from fedloom.training.cohort.tracing import trace
from fedloom.training.isolation import isolated
from fedloom.training.optimizers import StackedOptimizer, StackedSgd
from fedloom.training.python_state.fixed import READS_THE_MODEL, keeps_state
from fedloom.training.setup import TrainingSetup
from fedloom.training.stacked import StackedState, StackedTrainer

_TRACED_ROWS = 3, 2
_WIDE = 100
"""A first layer with this many inputs and outputs is *deferred*: its weights are updated once a block of steps."""


def graph_of(setup: TrainingSetup) -> Graph:
    """The model's graph. Raises Unsupported if it has none, or if a second batch of another size has another."""
    if setup.layout.buffers_beyond_float64:
        raise Unsupported(f"float64 cannot hold the buffer {next(iter(setup.layout.buffers_beyond_float64))}")
    with isolated(setup.device), setup.layout.fixed:
        first, second = (trace(setup, rows) for rows in _TRACED_ROWS)
    if first != second:
        differing = (new.line for old, new in zip(first.nodes, second.nodes, strict=False) if old != new)
        raise Unsupported(f"{next(differing, 'the model')} computes something else for each batch")
    return first


class CohortTrainer(StackedTrainer):
    """The trainer that records what a model computes, and runs that for all of a cohort's clients at once."""

    name = "cohort"

    def __init__(self, setup: TrainingSetup) -> None:
        """Raises Unsupported for a model or a loss that it cannot train as the plain loop does."""
        if setup.own_loss is not None and setup.layout.fixed.is_reached_by(setup.own_loss):
            raise Unsupported(READS_THE_MODEL)
        graph = graph_of(setup)
        self.graph = graph
        with isolated(setup.device), setup.layout.fixed:
            self.loss = loss_for(setup, graph, _TRACED_ROWS[0])
            changed = setup.layout.fixed.first_change()
            if changed:
                raise Unsupported(keeps_state(changed, "the loss"))
        computed = [node for node in graph.nodes if node.kernel is not kernels.reshape]
        frozen = sum(each.numel() for name, each in graph.constants.items() if graph.uses[name])
        super().__init__(setup, sum(math.prod(node.shape) for node in computed), frozen)
        self.draws = any(node.kernel is kernels.dropout for node in graph.nodes)
        self._uses_autograd = any(node.kernel in kernels.USES_AUTOGRAD for node in graph.nodes)
        self._holds_for = dict.fromkeys(_TRACED_ROWS, True)
        self._prepared = {INPUT, *(node.output for node in graph.preparation)}
        self._nodes = [node for node in graph.nodes if node.output not in self._prepared]
        to_defer = {node.output: self._weights_to_defer(node) for node in self._nodes}
        self._wide = {output: weights for output, weights in to_defer.items() if weights}
        deferred = {name for weights in self._wide.values() for name in weights.values()}
        runs = itertools.groupby(setup.layout.weights, lambda slot: slot.name in deferred)
        others = (list(slots) for is_deferred, slots in runs if not is_deferred)
        self._other_spans = [slice(slots[0].span.start, slots[-1].span.stop) for slots in others]

    def train(self, tasks: Sequence[ClientTask]) -> list[Trained]:
        covered = [task for task in tasks if all(map(self._graph_holds_for, self._batch_lengths(task)))]
        results = dict(zip(covered, super().train(covered), strict=True))
        return [results.get(task) or self.plain.train([task])[0] for task in tasks]

    def _batch_lengths(self, task: ClientTask) -> set[int]:
        batch = self.setup.options.batch(len(task.y))
        return {batch, len(task.y) % batch or batch}

    def _graph_holds_for(self, rows: int) -> bool:
        """Whether a batch of this many rows has the same graph. With BatchNorm, a single row has another."""
        if rows not in self._holds_for:
            try:
                with self.setup.layout.fixed:
                    self._holds_for[rows] = trace(self.setup, rows) == self.graph
            except Unsupported:
                self._holds_for[rows] = False
        return self._holds_for[rows]

    def take_steps(self, block: BatchBlock, state: StackedState) -> Tensor:
        loss = self.loss(block, state.optimizer.scale[: block.clients])
        # Inference mode makes each call cheaper, but autograd cannot use its tensors.
        needs_autograd = self._uses_autograd or isinstance(loss, AutogradLoss)
        with torch.no_grad() if needs_autograd else torch.inference_mode():
            return self._take_steps(block, state, loss)

    def _take_steps(self, block: BatchBlock, state: StackedState, loss: BlockLoss) -> Tensor:
        clients, steps, batch = block.y.shape[:3]
        graph = self.graph
        optimizer = state.optimizer
        layout = self.setup.layout
        values: dict[Value, Tensor] = {INPUT: block.x.flatten(1, 2)}
        values |= layout.views(optimizer.weights[:clients]).items()
        values |= {name: each[:clients] for name, each in state.buffers.items()}
        values |= {name: each.expand(clients, *each.shape) for name, each in graph.constants.items()}
        Passes(graph.preparation, values, []).forward()
        prepared = {value: values[value].split(batch, 1) for value in self._prepared}
        passes = Passes(self._deferring(optimizer, values, steps), values, state.generators)
        accumulators = layout.views(optimizer.accumulator[:clients])

        for step, lengths in enumerate(block.lengths.T.tolist()):
            for value, each in prepared.items():
                values[value] = each[step]
            passes.forward(lengths)
            grad_outputs = loss.grad_outputs(step, [values[each] for each in graph.outputs])
            gradients = passes.backward(zip(graph.outputs, grad_outputs, strict=True))
            optimizer.begin_step(clients)
            for name, gradient in gradients:
                if callable(gradient):
                    gradient(accumulators[name])
                else:
                    accumulators[name].add_(gradient)
            optimizer.finish_step(clients)
        return loss.sums()

    def _weights_to_defer(self, node: Node) -> dict[str, str]:
        """The names of a node's weight and bias, if it is a wide first layer and they are trainable and its own."""
        weights = {name: value for name, value in node.inputs.items() if isinstance(value, str)}
        is_first = node.kernel is kernels.linear and node.inputs["input"] in self._prepared and len(node.shape) == 1
        is_own = all(name in node.needs and self.graph.uses[value] == 1 for name, value in weights.items())
        is_wide = is_first and is_own and min(self.setup.module.get_parameter(weights["weight"]).shape) >= _WIDE
        return weights if is_wide else {}

    def _deferring(self, optimizer: StackedOptimizer, values: Mapping[Value, Tensor], steps: int) -> list[Node]:
        """The nodes for a block, with wide first layers deferred where the optimizer allows it."""
        if not isinstance(optimizer, StackedSgd) or optimizer.momentum:
            return self._nodes
        optimizer.spans = self._other_spans if steps > 1 else StackedSgd.spans
        clients = len(values[INPUT])
        views = self.setup.layout.views

        def kernel(node: Node) -> DeferredLinear:
            x = values[node.inputs["input"]]
            names = self._wide[node.output]
            weights = {role: values[name] for role, name in names.items()}
            if not optimizer.has_penalty:
                return DeferredLinear(x, weights)
            offsets = {} if optimizer.offset is None else views(optimizer.offset[:clients])
            offsets = {role: offsets[name] for role, name in names.items() if offsets}
            return PenalizedLinear(x, weights, steps, optimizer.rate[:clients], optimizer.l2, offsets)

        return [replace(n, kernel=kernel(n)) if steps > 1 and n.output in self._wide else n for n in self._nodes]
