"""The installer of a job's requirements.

The base Python runs this folder, so it uses only the standard library. installer.h starts it, and
installation.h describes its report to the node agent.
"""

import os
import sys

if sys.hexversion < 0x03080000:  # which could not even read the other files
    os.write(3, ("failed\n" + sys.executable + " is too old: they need Python 3.8 or later").encode())
    sys.exit(1)
else:
    from launch import main

    main()
