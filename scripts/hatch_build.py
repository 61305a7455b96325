"""Compiles the C files of kvoffload/native into the wheel. Without a compiler, the wheel is pure Python."""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "kvoffload/native/libroutines.so"


class NativeRoutines(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        library = Path(self.root, LIBRARY) if is_editable else Path(self._scratch.name, "libroutines.so")
        sources = sorted(Path(self.root, LIBRARY).parent.glob("*.c"))
        library.unlink(missing_ok=True)  # an older one may take other arguments
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-pthread", "-o", library, *sources], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"kvoffload will move blocks more slowly, without its C routines: {error}")
            return
        if not is_editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(library)] = LIBRARY

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._scratch.cleanup()
