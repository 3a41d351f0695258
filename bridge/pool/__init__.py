"""The pool of instances under every env and runner."""
