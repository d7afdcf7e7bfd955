"""Trying a cell's options against its data, before anything is trained."""

import contextlib

from fedloom.data.shards import Shards
from fedloom.engine.run import Run
from fedloom.errors import InputError
from fedloom.options.ending import Target
from fedloom.options.experiment import Experiment


def try_out(options: Experiment, shards: Shards, target: Target | None = None) -> str:
    """Raises InputError unless they fit and the run would have the metric of `target`. Returns its trainer."""
    if target and target != options.stop.target:
        trainer = try_out(options, shards)
        try:
            try_out(options.model_copy(update={"stop": options.stop.model_copy(update={"target": target})}), shards)
        except InputError as error:
            raise InputError(str(error).removeprefix("stop.")) from None
        return trainer
    run = Run(options, shards)
    with contextlib.closing(run.placement):
        return run.trainer
