"""An experiment's partition, for use in another tool."""

from fedloom.core.numeric import Array
from fedloom.data.preparation import client_rows
from fedloom.options.loading import Given, load_experiment, preflight


def load_partition(options: Given) -> dict[str, Array]:
    """Each client's row numbers in the source's training data, by the client's name, as a run would split them.

    They include the rows that a run holds out for validation or testing.

    Args:
        options: An experiment's options: a mapping, an `Experiment`, or the path of a file.
    """
    experiment = load_experiment(options)
    preflight(experiment)
    return client_rows(experiment.data, experiment.seed)
