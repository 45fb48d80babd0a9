"""Commands as users write them, and how their placeholders are filled."""
