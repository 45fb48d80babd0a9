"""The `callbacks` option: telling objects of events, and the loggers that are built in."""
