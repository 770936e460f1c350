"""Private. Storage formats: a module for each, with its tensors, checks, decoding and encoding."""
