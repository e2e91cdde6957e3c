"""These tests run real trainers, and skip those that are absent. `tools/stack.sh trainers` has them all."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import matplotlib

# The libraries read these variables on import. Offline, Ultralytics also sends no telemetry.
_config_directory = Path(tempfile.mkdtemp(prefix="fastload-trainers-"))
atexit.register(shutil.rmtree, _config_directory, ignore_errors=True)
os.environ.update(
    HF_HUB_OFFLINE="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=str(_config_directory),
    YOLO_OFFLINE="true",
)
# Ultralytics downloads this font unless the file exists.
(_config_directory / "Ultralytics").mkdir()
shutil.copy(
    Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), _config_directory / "Ultralytics/Arial.ttf"
)
