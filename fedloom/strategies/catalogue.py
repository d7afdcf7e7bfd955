"""The strategy that the options name."""

from fedloom import user_code
from fedloom.errors import InputError
from fedloom.options import strategy as chosen
from fedloom.options.experiment import Experiment
from fedloom.strategies.base import Strategy
from fedloom.strategies.centralized import Centralized
from fedloom.strategies.fedavg import FedAvg


def build_strategy(experiment: Experiment) -> Strategy:
    match options := experiment.strategy:
        case chosen.FedAvg():
            return FedAvg(options)
        case chosen.Centralized():
            return Centralized()
        case chosen.PythonStrategy():
            strategy = user_code.call(options.factory, **options.args)
            if not isinstance(strategy, Strategy):
                raise InputError(f"{options.factory} must return a fedloom.Strategy, not {type(strategy).__name__}.")
            return strategy
