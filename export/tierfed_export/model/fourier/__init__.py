"""Fourier transforms and their complex results, written in real arithmetic that every runtime has."""
