"""From the user's code to a network of pure functions."""
