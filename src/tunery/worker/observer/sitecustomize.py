"""Starts the observer in a trial's program, then runs the user's own `sitecustomize`, if any.

Every Python that a trial starts runs this file, so it keeps to syntax that Python 2 can read.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
try:
    if hasattr(sys, "addaudithook"):
        __import__("_tunery_observer").start_in_program()
finally:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this = sys.modules.pop("sitecustomize")
# If there is no other, `site` ignores the ImportError, as it would have without this file.
__import__("sitecustomize")
