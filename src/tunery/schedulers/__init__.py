"""Schedulers: the algorithms that decide how far each trial runs.

The engine calls a scheduler's `observe` with every fact, and then calls `decide` until that returns
None. Only `observe` may change a scheduler, so that replaying the record rebuilds it.

Read `fifo.py` first, then `base.py` and `median.py`. `adaptive.py` is the default scheduler, and
`registry.py` lists all of them by name.
"""
