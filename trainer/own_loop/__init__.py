"""`trainer.Checkpoints`: exact resume for a plain Accelerate script, which uses nothing else of ours."""
