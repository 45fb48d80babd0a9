"""The executors, which run attempts on this machine, on other machines or in virtual time.

`Executor` in the `controller` package is the interface through which the controller uses them.
"""
