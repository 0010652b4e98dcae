"""The `kv-ckpt` command. It never imports TensorFlow."""

from keras_kv_ckpt.cli.app import main

__all__ = ["main"]
