"""The main module of a process that a trial starts through `multiprocessing` without forking.

Such a process runs its parent's main module again, to find the functions that it is sent. This
module takes them from the pickled target instead of from the user's script. So the script needs no
`__main__` guard, and may be a notebook.
"""

if __name__ == "__mp_main__":
    from tunery.worker.loading import load_for_pool

    globals().update(load_for_pool())
