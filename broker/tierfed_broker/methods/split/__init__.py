"""Split learning, in which the gateway runs the later layers for a device that is too small."""
