"""Private. The trainer behind `qtrain train` and the recipe: settings, data, the loop, saving and resuming."""
