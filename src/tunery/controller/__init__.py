"""The controller: the loop that connects the engine, the record and an executor.

Read loop.py first. ports.py has the interfaces that the loop depends on.
"""
