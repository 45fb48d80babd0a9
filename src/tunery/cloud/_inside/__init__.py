"""The program that a launched job starts. It prepares the process, and runs the entry point.

Read `main.py` first.
"""
