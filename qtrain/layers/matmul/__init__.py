"""The ways to multiply by frozen weights. `choice` picks one, and nothing else does."""
