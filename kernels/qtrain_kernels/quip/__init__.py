"""QuIP#: its lattice codebooks, the search for their nearest points, and its orthogonal transform."""
