"""Starts the `normfuse` command, with the NVRTC that this package would use."""

import os
import sys
from pathlib import Path

from normfuse._run import nvrtc_path


def main() -> None:
    command = str(Path(__file__).with_name("bin") / "normfuse")
    environment = {**os.environ, "NORMFUSE_NVRTC_PATH": os.fsdecode(nvrtc_path())}
    os.execve(command, [command, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
