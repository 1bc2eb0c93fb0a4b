"""Models of a board, its battery, its link and the sun."""
