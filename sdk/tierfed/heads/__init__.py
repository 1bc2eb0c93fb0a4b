"""A classifier's last layer, and the sums over devices' samples from which the gateway solves it."""
