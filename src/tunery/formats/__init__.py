"""Reading sweep files, and translating those of other tools.

A file goes through three stages:

1. `document.py` reads YAML, JSON or TOML as plain data, and remembers each key's line.
2. `dialects.py` translates the data if it is a W&B, Azure ML or Batch AI file.
3. `native.py` parses the data into a target, a space and options.

`base_config.py` patches the user's own config file for each trial, and `digests.py` hashes the
user's files.
"""
