"""Folders, buckets and checkpoint files.

`location.Storage` is the interface to a folder or a bucket that every machine can reach.
"""
