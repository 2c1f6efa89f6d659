"""Puts the extension module, which lies in the native tree, in this module's place. See _engine.pyi."""

import importlib.util
import os
import sys

from ._command import home, program

spec = importlib.util.spec_from_file_location(__name__, home() / "lib/troupe/_engine.abi3.so")
assert spec
sys.modules[__name__] = importlib.util.module_from_spec(spec)
sys.modules[__name__].set_command(os.fsencode(program()))
