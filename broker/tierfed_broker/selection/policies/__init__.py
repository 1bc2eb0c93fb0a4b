"""The rules that rank the eligible devices."""
