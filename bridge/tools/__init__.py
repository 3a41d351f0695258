"""What `check` and `replay` do."""
