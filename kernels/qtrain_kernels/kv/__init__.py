"""Product-quantized keys and values: coding them, and attending to them without building them."""
