"""The arrays of a store, as kernels see them."""

from keras_kv_ckpt.table.kernels.compiling import Array

MAX_SLOTS = 3
Columns = tuple[Array, Array, Array, Array, Array]
"""A record is one row of each: `meta`, the values, and three slots. An unused slot has no columns."""

# The columns of `meta`, which is int64.
KEY = 0  # in a free record, the next free one
COUNT = 1  # `FREE` in a free record
UPDATED = 2  # the table's clock at the last update
STAMP = 3  # the epoch of the last change << 32 | the record's place in the undo log + 1
META_WIDTH = 4

FREE = -1
ABSENT = -1  # the row of a key that has none
MASKED = -2  # the row of key 0 under `mask_zero`

# The items of `state`, which is int64.
SIZE = 0  # live records
HIGH = 1  # records ever used
NEXT_FREE = 2
SEED = 3  # of the index's hash, so that no set of ids is slow in every process
SHIFT = 4  # from a 32-bit tag to its home cell
CURSOR = 5  # while the index grows, smaller tags still have their old homes
EPOCH = 6  # ends with each snapshot
CHANGES = 7  # how often a record was changed for the first time in an epoch
SNAPSHOT_HIGH = 8  # an open snapshot holds records below this row...
SNAPSHOT_SINCE = 9  # ...that were changed after this epoch
UNDO_SIZE = 10
STATE_SIZE = 11
