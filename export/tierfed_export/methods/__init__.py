"""What split learning and device groups need from export."""
