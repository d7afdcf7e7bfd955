"""Which trainer a run takes. It follows from the options alone, never from timing."""

from fedloom.options.experiment import Experiment
from fedloom.training.plain import PlainTrainer
from fedloom.training.protocol import Problem, Trainer


def choose_trainer(problem: Problem, options: Experiment) -> tuple[Trainer, str]:
    """The trainer, and the reason for it."""
    return PlainTrainer(problem), "it takes any module"
