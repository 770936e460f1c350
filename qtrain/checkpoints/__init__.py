"""Private. Reading the folders and files that other tools write."""
