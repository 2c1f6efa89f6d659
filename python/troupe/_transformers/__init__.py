"""The parts of troupe.transformers.Trainer. troupe._framework says how it works."""
