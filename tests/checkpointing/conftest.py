from tests.servers import s3_server, s3_url  # noqa: F401
