"""What split learning, FedGH and device groups need from export."""
