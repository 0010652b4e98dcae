"""The package's one logger, for what users should know but need not catch."""

import logging

logger = logging.getLogger("keras_kv_ckpt")
