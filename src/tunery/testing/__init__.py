"""Checks for a scheduler or a searcher of your own. Tunery's own algorithms pass them too.

Read `world.py` first, which simulates a sweep with faults. `contract.py` uses it to check
schedulers, and `search_contract.py` to check searchers.
"""

from tunery.testing.contract import check_scheduler
from tunery.testing.search_contract import check_searcher
from tunery.testing.world import Faults, simulate_faults

__all__ = ["Faults", "check_scheduler", "check_searcher", "simulate_faults"]
