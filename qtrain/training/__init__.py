"""Private. The trainer behind `qtrain train` and the recipe: the loop, its strategies and a run's folder."""
