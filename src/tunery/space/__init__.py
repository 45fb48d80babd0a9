"""Search spaces: the parameters that users write, and the map from points to configs.

Read `parameters.py` first, and then `space.py`.
"""
