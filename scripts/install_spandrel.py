"""Installs spandrel for the tests, without torchvision.

The published torchvision does not import beside a build of torch for the CPU. spandrel imports it
for two architectures that are no upscalers, so those imports are taken out of this copy.
"""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

CONSTRAINTS = Path(__file__).parent.parent / "constraints.txt"


def main() -> None:
    flags = "--quiet", "--no-deps", "--constraint", CONSTRAINTS
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "spandrel"], check=True)
    for file in Path(sysconfig.get_path("purelib"), "spandrel").rglob("*.py"):
        source = file.read_text("utf-8")
        if (without := re.sub(r"(?m)^from torchvision.*\n", "", source)) != source:
            file.write_text(without, "utf-8")


if __name__ == "__main__":
    main()
