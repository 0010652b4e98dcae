"""Tables sharded over the workers of a `tf.distribute` strategy."""
