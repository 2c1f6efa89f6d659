"""The extension module of actors and tasks. See native.pyi."""

from .._command import load_extension

load_extension(__name__, "_remote.abi3.so")
