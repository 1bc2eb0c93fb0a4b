"""Converting a model to TFLite, quantizing it to int8, and writing it as C."""
