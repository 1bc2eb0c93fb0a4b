"""What a gateway saves, and how."""
