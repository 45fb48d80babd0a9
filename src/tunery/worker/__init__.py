"""The code that runs in worker processes, and the fork server that starts them.

Read `process.py` first, for the life of a worker. `function.py` runs a Python function, and
`commands/` runs a program. `calls.py` has the calls that training code makes, such as `tn.report`,
and `session.py` carries them out.
"""
