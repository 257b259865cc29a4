from runner import UsageError
from tests.support import unavailable
from tests.support.planning import device_named


def opencl_device():
    """Skips the test where there is no OpenCL, except in CI."""
    try:
        return device_named("opencl")
    except UsageError as error:
        unavailable(str(error))
