"""Tables as Parquet files, for analysis and vector indexes."""

from typing import Any

SUFFIX = ".parquet"
METADATA = b"keras-kv-ckpt"
KEY, VECTOR, COUNT, AGE, SLOT = "key", "vector", "count", "age", "slot_"


def import_pyarrow() -> Any:
    try:
        import pyarrow.compute
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(
            "Parquet needs pyarrow: pip install 'keras-kv-ckpt[parquet]', "
            'or in a checkout: pip install ".[parquet]"'
        ) from error
    return pyarrow
