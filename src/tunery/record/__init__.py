"""The record of a sweep: its SQLite file, the lock on its folder, and its mirror in `storage`.

Only the controller writes the record. Any process may read it.
"""
