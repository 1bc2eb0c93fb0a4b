"""Finding which axes follow the width, and so how the tiers nest."""
