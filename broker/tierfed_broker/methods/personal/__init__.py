"""Personal models, of which some or all layers stay on each device."""
