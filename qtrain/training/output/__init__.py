"""A run's folder: what the trainer writes there, and reads back to resume."""
