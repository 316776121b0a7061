"""The one way in which outputs reach the user's disk. Nothing that is theirs is ever lost."""

from narrowgauge.delivery.delivery import Delivery
from narrowgauge.delivery.output import Origin, Output

__all__ = ["Delivery", "Origin", "Output"]
