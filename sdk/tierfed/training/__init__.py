"""The arithmetic of local training: batches, augmentation, optimizers and batch-norm statistics."""
