"""The way from a sweep's options to the runs that it needs."""
