"""FP8 weights with a scale for each block: their decoding, and the matmul that takes them as they are."""
