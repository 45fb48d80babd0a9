"""What a sweep is made of: spaces, the spec, facts and decisions. No I/O, no clock."""
