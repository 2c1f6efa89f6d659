"""The parts of troupe.lightning.Strategy. troupe._framework says how it works."""
