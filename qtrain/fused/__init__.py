"""Private. The forwards that `optimize` swaps into transformers' modules, and the checks of when they may run."""
