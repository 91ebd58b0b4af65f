"""Print the lowest versions that setup.cfg allows, of the "required" packages or the "extras"."""

import re
import sys
from pathlib import Path

required, extras = Path("setup.cfg").read_text().split("[options.extras_require]")
section = {"required": required, "extras": extras}[sys.argv[1]]
for name, version in re.findall(r"^ +([\w-]+(?:\[.*\])?)>=([\d.]+)$", section, re.MULTILINE):
    print(f"{name}=={version}")
