"""What happens to an update between a client's training and the server's step."""

from fedloom.options.aggregation import AnyAggregation, MeanAggregation
from fedloom.options.attack import AnyAttack, NoAttack
from fedloom.options.privacy import AnyPrivacy, NoPrivacy
from fedloom.options.update import UpdateOptions

__all__ = ["AnyAggregation", "AnyAttack", "AnyPrivacy", "MeanAggregation", "NoAttack", "NoPrivacy", "UpdateOptions"]
