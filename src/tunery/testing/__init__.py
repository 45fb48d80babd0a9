"""For testing a scheduler of your own: the checks that Tunery's own schedulers pass."""

from tunery.testing.contract import check_scheduler
from tunery.testing.world import Faults, simulate_faults

__all__ = ["Faults", "check_scheduler", "simulate_faults"]
