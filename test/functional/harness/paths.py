"""Where the checkout and the build under test are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("KEELWAY_BUILD") or ROOT / "build").resolve()
