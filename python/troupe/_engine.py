"""The extension module of troupe.Loop. See _engine.pyi."""

import os

from ._command import load_extension, program

load_extension(__name__, "_engine.abi3.so").set_command(os.fsencode(program()))
