"""What an agent keeps across a restart."""
