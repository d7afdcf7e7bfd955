"""Which trainer a run takes. It follows from the options and the module's structure, never from timing."""

from torch import nn

from fedloom.models.cnn import Cnn
from fedloom.options.experiment import Experiment
from fedloom.training.convolutional import LARGEST_SIDE, CnnTrainer
from fedloom.training.dense import DenseTrainer, dense_layers
from fedloom.training.plain import PlainTrainer
from fedloom.training.private import PrivateTrainer
from fedloom.training.protocol import Problem, Trainer
from fedloom.training.rehearsal import NotVectorizable, rehearse
from fedloom.training.vectorized import VmapTrainer

# vmap saves the cost of a call, not arithmetic. On a CPU it gains nothing on larger steps than these.
_MOST_WEIGHTS = 2**17
_MOST_ACTIVATIONS = 2**18
_ACTIVATIONS_PER_GPU = 2**28

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def choose_trainer(problem: Problem, options: Experiment) -> tuple[Trainer, str]:
    """The trainer, and the reason for it."""
    is_forced, has_hooks = options.train.trainer == "plain", _has_hooks(problem.module)
    is_standard = not (is_forced or has_hooks or options.train.loss) and problem.spec.task != "next_token"
    layers = _trainable_stack(problem) if is_standard else []
    if options.privacy.type == "example":
        trainer = PrivateTrainer(problem, options.privacy.clipping_radius, layers)
        return trainer, "example-level privacy needs each example's gradient"
    if is_forced or has_hooks:
        return PlainTrainer(problem), "train.trainer asks for it" if is_forced else "the model has hooks"
    if layers:
        return DenseTrainer(problem, layers), "the model is dense layers with ReLU"
    is_our_cnn = is_standard and options.model.type == "cnn" and problem.device.type == "cpu"
    if is_our_cnn and isinstance(problem.module, Cnn) and max(problem.spec.input_shape[1:]) <= LARGEST_SIDE:
        return CnnTrainer(problem, problem.module), "the model is the built-in CNN"
    try:
        return VmapTrainer(problem, _clients_under_vmap(problem)), "vmap runs the model, and its steps are small"
    except NotVectorizable as reason:
        return PlainTrainer(problem), str(reason)


def _has_hooks(module: nn.Module) -> bool:
    """Code that runs beside a module's own, and that a faster trainer would skip or confuse."""
    return any(
        "forward" in vars(part) or any(getattr(part, kind) for kind in _HOOKS) for part in module.modules()
    ) or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters())


def _trainable_stack(problem: Problem) -> list[nn.Linear]:
    """The model's dense layers, if it is nothing else and none of their weights is frozen or tied."""
    layers = dense_layers(problem.module, len(problem.spec.input_shape))
    used = [id(parameter) for layer in layers for parameter in layer.parameters()]
    return layers if used == list(map(id, problem.layout.parameters(problem.module))) else []


def _clients_under_vmap(problem: Problem) -> int:
    on_cpu, batch = problem.device.type == "cpu", problem.options.batch_size
    if on_cpu and problem.layout.size > _MOST_WEIGHTS:
        raise NotVectorizable("the model is too large to gain from vmap")
    if batch == "full":
        raise NotVectorizable("full batches gain nothing from vmap")
    if problem.layout.buffers:
        raise NotVectorizable("the model has buffers")
    activations = rehearse(problem) * batch
    if on_cpu and activations > _MOST_ACTIVATIONS:
        raise NotVectorizable("a batch is too much work to gain from vmap")
    return max(_ACTIVATIONS_PER_GPU // activations, 1)
