"""The engine, which runs the life cycle of trials: events go in, and facts come out.

Nothing here does I/O or reads a clock. Read `engine.py` first, and then `sweep_state.py`.
"""
