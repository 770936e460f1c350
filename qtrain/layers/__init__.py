"""Private. Layers that compute with a stored weight, whatever its format."""
