"""Actors and tasks. docs/architecture.md has the design; start reading at runtime.py."""
