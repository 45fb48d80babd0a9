"""Real sweeps under random faults, checked against an event log kept outside their record."""
