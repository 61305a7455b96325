"""Opens a cache service that a test engine starts to `tests.rig.service`. Every other process is left alone."""

import os
import sys


def _open_up():
    from tests.rig import service

    service.obey_tests()


if "kvoffload.service.server" in sys.orig_argv:
    os.register_at_fork(after_in_child=_open_up)
elif sys.orig_argv[1:4] == ["-m", "kvoffload", "serve"]:
    _open_up()
