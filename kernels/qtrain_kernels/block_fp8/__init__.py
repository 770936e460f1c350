"""FP8 weights with a scale for each block: their decoding, and the product that takes them as they are."""
