"""Shims: modules that replace a tracking library in a command with `capture`.

They run in the script's own Python, which may be older and lack Tunery. So they use only the
standard library of 3.9 and relative imports. Each is named as its library is, is listed in
`tunery.command.command.CAPTURED`, and has:

- `__version__`, which is also given to `importlib.metadata`;
- `__all__`, the names that the library and each of its submodules seem to have (others are inert);
- `environment(trial, config, folder)`, the variables to add, which the worker calls;
- optionally `find(module, name)`, for what only one submodule has, or else None.

Read `facade.py` first, for how a shim is imported. `channel.py` sends its metrics to the worker.
"""
