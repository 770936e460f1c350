"""Private. From a user's files to batches: `sources`, then `rows`, `encoding`, `examples` and `batches`."""
