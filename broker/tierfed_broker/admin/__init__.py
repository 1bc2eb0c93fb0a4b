"""How an operator's orders reach a gateway, whether or not it is running."""
