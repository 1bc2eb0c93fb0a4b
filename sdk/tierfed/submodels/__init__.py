"""Which coordinates of the model's flat vector each tier holds, and the layer tables of the C client."""
