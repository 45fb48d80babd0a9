"""What a searcher of your own is written with. See docs/own-searcher.md."""

from tunery.searchers.own import Outcome, Problem, Searcher

__all__ = ["Outcome", "Problem", "Searcher"]
