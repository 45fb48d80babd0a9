"""Commands as users write them, and how their placeholders are filled for each trial.

Nothing here starts a process. Read `command.py` first, and then `placeholders.py`.
"""
