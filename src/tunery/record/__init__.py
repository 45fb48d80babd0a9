"""The sweep folder and the record in it."""
