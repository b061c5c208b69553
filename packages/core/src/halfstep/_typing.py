"""The bases of the prepared optimizer and scheduler.

mypy gives a variable the type of its first value, so it accepts `optimizer = rt.prepare(optimizer)`
only if the result is an `AdamW` too. A prepared object can stand in for its original, so type
checkers are told that it is each of torch's own. At run time it has the plain base alone.
"""

from typing import TYPE_CHECKING

from torch import optim
from torch.optim import lr_scheduler

if TYPE_CHECKING:

    class AnyOptimizer(  # type: ignore[misc]
        optim.AdamW, optim.SGD, optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adamax,
        optim.ASGD, optim.LBFGS, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop,
        optim.SparseAdam,
    ): ...  # fmt: skip

    class AnyScheduler(  # type: ignore[misc]
        lr_scheduler.LambdaLR, lr_scheduler.ChainedScheduler, lr_scheduler.ConstantLR,
        lr_scheduler.CosineAnnealingLR, lr_scheduler.CosineAnnealingWarmRestarts,
        lr_scheduler.CyclicLR, lr_scheduler.ExponentialLR, lr_scheduler.LinearLR,
        lr_scheduler.MultiplicativeLR, lr_scheduler.MultiStepLR, lr_scheduler.OneCycleLR,
        lr_scheduler.PolynomialLR, lr_scheduler.ReduceLROnPlateau, lr_scheduler.SequentialLR,
        lr_scheduler.StepLR,
    ): ...  # fmt: skip

else:
    AnyOptimizer, AnyScheduler = optim.Optimizer, lr_scheduler.LRScheduler
