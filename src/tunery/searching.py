"""The public names for writing a searcher of your own. See docs/own-searcher.md."""

from tunery.searchers.own import Outcome, Problem, Searcher

__all__ = ["Outcome", "Problem", "Searcher"]
