"""A module for each command but `train`. Results go to standard output, and the rest to the log."""
