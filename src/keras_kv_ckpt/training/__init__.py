"""The Keras side: the layer, its training, and the ways to save it."""
