"""Gateways under a gateway: the parent's side and the child's."""
