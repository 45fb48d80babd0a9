"""What a person sees of a sweep in a terminal."""
