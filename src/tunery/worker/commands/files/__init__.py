"""Reads metrics from the files that a program writes, and notices files that trials share.

`written.py` knows which files are the trial's own. `tail.py` reads one as it grows, in one of the
`formats.py`. `search.py` chooses the file and the name that give a metric. `metric_files.py` joins
them for `MetricReader`.
"""
