"""The parts of `remote-sim evaluate`: running the episodes, and reporting on them."""
