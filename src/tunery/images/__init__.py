"""Images with Tunery, the user's libraries and the user's files."""
