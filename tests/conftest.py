import os
import signal

from hypothesis import HealthCheck, settings

from tests.publish.servers import admin, redis_port, redis_url  # noqa: F401
from tests.servers import s3_server, s3_url  # noqa: F401

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background jobs ignore Ctrl-C, and some tests send one to themselves or their children.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
