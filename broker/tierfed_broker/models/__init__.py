"""Each tier's finished models: scoring, promoting, writing and distributing them."""
