"""The way from clients' updates to a step of the model. Updates are flat float32 NumPy vectors."""
