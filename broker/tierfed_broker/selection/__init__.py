"""Which devices may take part in a round, which are chosen, and how much work each gets."""
