"""The dynamic embeddings of TensorFlow Recommenders Addons."""
