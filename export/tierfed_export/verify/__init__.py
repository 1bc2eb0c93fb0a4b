"""Numerical checks that the graphs compute what the user's code does."""
