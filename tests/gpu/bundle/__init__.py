"""The GPU bundle's runner, which needs only the standard library. docs/gpu-bundle.md is the manual."""
