"""Matmuls on 8-bit tensor cores. `quantize` describes the operands; the other files make or multiply them."""
