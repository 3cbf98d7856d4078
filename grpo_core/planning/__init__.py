"""Memory, layout and row sizes, from the settings, the model's shape and the hardware."""
