"""The default models and learners. Checkpoints name `modules` and `learners`, which therefore keep their paths."""
