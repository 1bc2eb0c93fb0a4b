"""What federating buys: the fleet set between its devices training alone, and training on their pooled data."""
