"""Writes a first sweep file from a script's own arguments, for `tunery init`."""
