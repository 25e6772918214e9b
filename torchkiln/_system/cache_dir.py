"""Where compiled code is kept between processes."""

import os
from pathlib import Path

import platformdirs


def default_cache_dir() -> Path:
    chosen = os.environ.get("TORCHKILN_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("torchkiln")
