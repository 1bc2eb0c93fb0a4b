"""The arithmetic of local training: batches, augmentation, SGD and batch-norm statistics."""
