"""Writing, reading and removing the saved state of trials."""
