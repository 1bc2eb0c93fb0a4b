"""The parts of a model that training leaves as they are."""
