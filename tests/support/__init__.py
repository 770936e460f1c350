"""What several test files share. Nothing here computes with qtrain's kernels or formats."""
