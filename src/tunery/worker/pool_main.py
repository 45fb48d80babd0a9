"""Stands for the user's script in a process that a trial starts by `spawn` or a fork server.

Such a process runs its parent's main module again, to find the functions that it is sent. This one
takes them from what was shipped, so the script needs no `__main__` guard and may be a notebook.
"""

if __name__ == "__mp_main__":
    from tunery.worker.loading import load_for_pool

    globals().update(load_for_pool())
