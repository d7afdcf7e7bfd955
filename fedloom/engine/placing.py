"""The placement that the options ask for."""

import torch

from fedloom.data.shards import Shards
from fedloom.engine.executor import Executor
from fedloom.engine.placement import Placement
from fedloom.engine.workshop import Workshop
from fedloom.options.experiment import Experiment
from fedloom.parameter_server.placement import ShardedPlacement
from fedloom.parameter_server.recipes import skeleton
from fedloom.parameter_server.tables import declared_tables
from fedloom.strategies.base import Strategy
from fedloom.training.initial import initial_module, load_weights


def place(options: Experiment, shards: Shards, strategy: Strategy, executor: Executor, device: str) -> Placement:
    module, recipes = skeleton(options, shards) if declared_tables(options) else (initial_module(options, shards), [])
    if options.server.shards:
        return ShardedPlacement(options, shards, module, recipes, strategy, executor, device)

    # By the shards' own recipes, so that a run starts from the same weights with and without them.
    for recipe in recipes:
        rows = torch.empty(recipe.table.rows, recipe.table.width)
        recipe.fill(rows.numpy(), 0)
        module.get_parameter(recipe.table.parameter).data = rows
    if recipes and options.model.init not in ("default", "zeros"):
        load_weights(module, options.model.init)
    tables = [recipe.table for recipe in recipes]
    return Placement(Workshop.of(options, shards, module, device), strategy, executor, tables)
