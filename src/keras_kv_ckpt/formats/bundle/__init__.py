"""TensorFlow's tensor bundles: a `.index` file, and the `.data-*` files that it points into."""
