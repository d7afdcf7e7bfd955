"""How long clients take, and how often they fail."""

from pydantic import Field

from fedloom.options.base import Options


class DeviceOptions(Options):
    """How long clients take on the simulated clock, and how often they fail."""

    ms_per_example: float = Field(1.0, ge=0, description="Simulated training time per example and epoch.")
    dropout_rate: float = Field(0.0, ge=0, lt=1, description="The chance that a task is never uploaded.")
