"""The loop that keeps every instance working, and the decisions that it makes."""
