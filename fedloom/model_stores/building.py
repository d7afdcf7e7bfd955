"""Building the model and the model store that the options ask for."""

import logging
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import nn

from fedloom.aggregation.optimizers import Ftrl, LazyAdam
from fedloom.aggregation.server_step import ServerOptions, optimizers_by_parameter
from fedloom.core.errors import InputError
from fedloom.core.executor import Executor
from fedloom.core.state import RunState
from fedloom.data.ragged import is_ragged
from fedloom.model_stores.architecture import Architecture
from fedloom.model_stores.base import ModelStore
from fedloom.model_stores.dense.store import DenseStore
from fedloom.model_stores.initializers import build_without_tables
from fedloom.model_stores.memory import check_memory
from fedloom.model_stores.settings import RunSettings
from fedloom.model_stores.sharded.store import ShardedStore
from fedloom.model_stores.sharded.work import ShardedArchitecture, ShardedContext
from fedloom.model_stores.tables import EmbeddingTable
from fedloom.model_stores.worker import WorkerContext
from fedloom.storage.store import Store
from fedloom.training.client import Client
from fedloom.training.initial import load_weights
from fedloom.training.pretrained.checks import check_stored_inputs
from fedloom.training.roles import TensorRoles, find_head

log = logging.getLogger(__name__)


def open_model_store(
    settings: RunSettings,
    client: Client | None,
    executor: Executor,
    saved: RunState | None,
    checkpoint: Store | None,
) -> ModelStore:
    """The model store of a new run, or of one that goes on from the state `saved` in the folder `checkpoint`."""
    options = settings.options
    shards = settings.shards
    check_stored_inputs(options.model, shards)
    if is_ragged(shards.train.x):
        for note in shards.notes:
            log.warning("%s", note)
    module, initializers = build_without_tables(options, shards)
    check_memory(settings, module, client is not None, executor)
    tables = [each.table for each in initializers]
    if not saved:
        _refuse_missing_tables(options.server, module, tables)
    if saved:
        head: Collection[str] | None = saved.head
    else:
        # Only a client method needs one, unless the server asks for it later.
        head = find_head(module, options.model, shards) if client or options.model.head else ()
    roles = TensorRoles.of(module, options.model, client, head)
    if options.server.shards:
        sharded = ShardedContext(settings, ShardedArchitecture(settings, module, roles, initializers))
        return ShardedStore(sharded, _state(sharded, saved), executor, checkpoint)
    # As the shards would fill them, so that a run starts from the same weights on either store.
    for each in initializers:
        rows = torch.empty(each.table.rows, each.table.width)
        each.fill(rows.numpy(), 0)
        module.get_parameter(each.table.parameter).data = rows
    if initializers and options.model.init_file:
        load_weights(module, options.model.init_file)
    context = WorkerContext(settings, Architecture(settings, module, roles, client))
    del module  # The context has a copy, and another is about to be made.
    return DenseStore(context, _state(context, saved), executor, tables)


def _state(context: WorkerContext, saved: RunState | None) -> RunState:
    weights, buffers, _ = context.architecture.initial_model(is_new=saved is None)
    if saved and (saved.weights.shape, saved.buffers.shape) != (weights.shape, buffers.shape):
        raise InputError(
            f"The run's checkpoint has {saved.weights.size:,} weights and {saved.buffers.size:,} values of buffers, "
            f"but the model now has {weights.size:,} and {buffers.size:,}. Undo the change to its code."
        )
    if saved:
        return saved
    applied = np.zeros(context.shards.clients, np.int32)
    return RunState(
        weights, buffers, applied, context.pipeline.initial_state(), head=sorted(context.architecture.roles.head)
    )


def _refuse_missing_tables(server: ServerOptions, module: nn.Module, tables: Sequence[EmbeddingTable]) -> None:
    optimizers = optimizers_by_parameter(
        server, [name for name, each in module.named_parameters() if each.requires_grad]
    )
    embeddings = {name for name, part in module.named_modules() if isinstance(part, nn.Embedding)}
    for name in sorted(embeddings - {table.module for table in tables}):
        optimizer = optimizers.get(f"{name}.weight")
        if isinstance(optimizer, LazyAdam | Ftrl):
            raise InputError(
                f"{optimizer.type} would step every row of {name}, and not only those that were sent, since "
                "server.tables does not list it. List it there, or give it another optimizer."
            )
