"""What keeps stored ids, their masks and held-out files from being misread."""
