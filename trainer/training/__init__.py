"""What is trained: learners, their optimizers and guard, and evaluation."""
