"""The parts of `remote-sim train`: its settings file, its folder and its Ray."""
