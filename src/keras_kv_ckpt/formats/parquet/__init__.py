"""Tables as Parquet files, for analysis and vector indexes."""

from typing import Any

from keras_kv_ckpt.errors import missing_extra

SUFFIX = ".parquet"
METADATA = b"keras-kv-ckpt"
KEY, VECTOR, COUNT, AGE, SLOT = "key", "vector", "count", "age", "slot_"


def import_pyarrow() -> Any:
    try:
        import pyarrow.compute
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(missing_extra("parquet", "pyarrow")) from error
    return pyarrow
