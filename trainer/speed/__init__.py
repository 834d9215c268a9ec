"""The fast paths of a step. Each has a plain twin that it must equal; `training/trial.py` compares them."""
