"""The tunery command."""
