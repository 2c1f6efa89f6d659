"""The parts of troupe.Trainer. Its caller checks the job, and its workers train on a Loop."""
