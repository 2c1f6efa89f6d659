"""The parts of troupe.Loop. docs/architecture.md says how they fit together."""
