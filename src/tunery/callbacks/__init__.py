"""The `callbacks` option: calling the user's objects on events, and the built-in loggers.

Read base.py first, and then dispatcher.py. All of this runs in the controller's process.
"""
