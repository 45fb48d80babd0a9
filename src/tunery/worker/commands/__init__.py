"""Runs attempts of a command in a worker, and reads their metrics from what the program writes.

Read `runner.py` first, and then `program.py`. Output passes through these files in turn:
`lines.py` splits it into lines, `metric_parser.py` turns lines into rows, `evaluations.py`
picks the rows that are evaluations, `steps.py` numbers them, and `reporter.py` sends them.

Before that, `displays.py` drops the redraws of Rich's bars. The parser leaves `val loss 1.23` to
`phrases.py` and tables to `tables.py`, and `spellings.py` decides between a name's spellings.
"""
