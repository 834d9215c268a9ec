"""With this folder on PYTHONPATH, every Python process has the simulated accelerator: launchers and ranks too."""

import runpy
from pathlib import Path

import simulated

runpy.run_path(str(Path(__file__).parents[2] / "support" / "startup" / "sitecustomize.py"))  # which this file hides
simulated.install()
