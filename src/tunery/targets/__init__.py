"""Makes a function or a command ready to run as trials, and tells when its code has changed."""
