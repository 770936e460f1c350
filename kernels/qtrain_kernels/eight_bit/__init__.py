"""Products on 8-bit tensor cores. `cast` describes the operands; the other files make or multiply them."""
