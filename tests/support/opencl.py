from runner.config.schema import Device
from runner.errors import UsageError
from runner.worker.clock import clock_for
from tests.support import unavailable


def opencl_clock():
    """Skips the test where there is no OpenCL, except in CI."""
    try:
        return clock_for(Device("opencl", clock="runner.worker.opencl_clock.OpenClClock"))
    except UsageError as error:
        unavailable(str(error))
