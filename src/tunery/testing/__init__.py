"""For testing a scheduler or a searcher of your own: the checks that Tunery's own pass."""

from tunery.testing.contract import check_scheduler
from tunery.testing.search_contract import check_searcher
from tunery.testing.world import Faults, simulate_faults

__all__ = ["Faults", "check_scheduler", "check_searcher", "simulate_faults"]
