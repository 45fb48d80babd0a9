"""Running attempts on other machines, through an agent on each.

`executor`, `provisioner` and the providers run in the controller's process. `agent`, `workspace`
and `relay` run on the other machines. `file_transfer` has a part on each side.
"""
