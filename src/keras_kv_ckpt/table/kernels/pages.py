"""Making the system hand out memory before it is needed."""

from keras_kv_ckpt.table.kernels.compiling import Array, kernel
from keras_kv_ckpt.table.kernels.intrinsics import rewrite


@kernel
def touch_pages(memory: Array, page_size: int) -> None:
    for at in range(0, len(memory), page_size):
        rewrite(memory, at)
