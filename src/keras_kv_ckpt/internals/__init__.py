"""Every use of a private name of Keras or TensorFlow. The tests of their callers run them for real."""
