"""Searchers: the algorithms that choose which configs to try.

The controller calls a searcher's `observe` with the facts, and `suggest` for each new config. Most
searchers work in the unit cube, where each parameter is a coordinate from 0 to 1.

Read `sampling.py` first, then `learning.py` and `tpe.py`. `auto.py` is the default searcher,
`own.py` runs a user's own, and `registry.py` lists all of them by name.
"""
