"""Which trainer a run takes. It follows from the options and the module's structure, never from timing."""

from torch import nn

from fedloom.options.experiment import Experiment
from fedloom.training.dense import DenseTrainer, dense_layers
from fedloom.training.plain import PlainTrainer
from fedloom.training.protocol import Problem, Trainer


def choose_trainer(problem: Problem, options: Experiment) -> tuple[Trainer, str]:
    """The trainer, and the reason for it."""
    if options.train.trainer == "plain":
        return PlainTrainer(problem), "train.trainer asks for it"
    if _is_customized(problem.module):
        return PlainTrainer(problem), "the model has hooks"
    layers = dense_layers(problem.module, len(problem.spec.input_shape))
    uses = len(list(problem.module.named_parameters(remove_duplicate=False)))
    if (
        layers
        and uses == len(problem.layout.weights)
        and not options.train.loss
        and problem.spec.task != "next_token"
    ):
        return DenseTrainer(problem, layers), "the model is dense layers with ReLU"
    return PlainTrainer(problem), "it takes any module"


def _is_customized(module: nn.Module) -> bool:
    return any(
        "forward" in vars(part)
        or part._forward_hooks
        or part._forward_pre_hooks
        or part._backward_hooks
        or part._backward_pre_hooks
        for part in module.modules()
    ) or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters())
