"""Small helpers that know nothing about federated learning."""
