"""With this folder on PYTHONPATH, every Python process has the simulated accelerator: launchers and ranks too."""

import simulated

simulated.install()
