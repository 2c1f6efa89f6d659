"""The sitecustomize of a job with requirements. It gives them to any Python that the job starts, however that
is named. A layer has a copy of this file, which ends with a call of `start`."""

import os
import site
import sys


def put_layer_first(layer: str, base_folders: "list[str]") -> None:
    """After the standard library, which a package's backport must not hide, and before all the base's."""
    if layer not in sys.path:
        site.addsitedir(layer)
    library = os.path.dirname(os.__file__)
    end = 1 + max(at for at, path in enumerate(sys.path) if path == library or path.endswith("lib-dynload"))
    first = [path for path in sys.path[:end] if path not in (layer, *base_folders)]
    sys.path[:] = [*first, layer, *(path for path in sys.path if path not in (*first, layer))]


def run_hidden_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as problem:
        if problem.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def start(layer: str, base_folders: "list[str]", tag: str) -> None:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    if sys.implementation.cache_tag == tag:
        put_layer_first(layer, base_folders)
    else:
        sys.stderr.write(
            f"[troupe: {sys.executable} runs without the job's requirements, which were installed for {tag}; "
            "to install them for this Python, set TROUPE_PYTHON to it]\n"
        )
    run_hidden_sitecustomize()
