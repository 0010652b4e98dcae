import sys

from keras_kv_ckpt.cli import main

sys.exit(main())
