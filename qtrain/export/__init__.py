"""Private. Turning a base and its adapter into something to deploy."""
