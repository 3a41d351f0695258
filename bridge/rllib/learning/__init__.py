"""The default models and learners. Checkpoints name their classes, which therefore keep their paths."""
