import time


def wait_for(condition, what="the condition", seconds=40):
    """Return the first true result of `condition`, or fail at the deadline."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.03)
    return result
