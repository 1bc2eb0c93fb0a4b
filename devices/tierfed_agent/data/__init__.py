"""The device's own samples: reading, recording, screening and holding out."""
