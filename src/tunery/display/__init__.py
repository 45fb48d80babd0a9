"""What a person sees of a sweep in a terminal or a notebook.

For progress, read `tracker.py` first. It makes the frames that `progress.py`, `live.py` and
`notebook.py` draw. `summary.py` writes the text at the end of a sweep.
"""
