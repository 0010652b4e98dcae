"""SavedModels that need nothing but TensorFlow."""
