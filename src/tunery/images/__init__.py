"""Building container images that hold Tunery, the user's libraries and the user's files.

Launches and executors use it. Read `context.py` first for what goes into an image, and then
`builders.py` for how it is built.
"""
