import tracemalloc


def peak_bytes(action):
    """Tables are mapped memory, which this does not count."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
