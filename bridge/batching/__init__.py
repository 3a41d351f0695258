"""Between single results or actions and the batches of a vector env."""
