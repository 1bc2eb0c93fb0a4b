"""The device's side of personal models, split learning and secure aggregation."""
