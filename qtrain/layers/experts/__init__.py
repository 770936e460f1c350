"""A layer's routed experts: one module, with the attributes of transformers' experts interface."""
