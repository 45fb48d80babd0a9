"""The `tunery` command.

`main.py` is the entry point, and `arguments.py` declares every command and flag. Each command is a
function of the same name in one of the other modules. It takes the parsed arguments and returns the
exit status.
"""
