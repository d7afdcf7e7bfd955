"""The clients' devices: their speed, their links, their failures, and when they are available."""
