import threading
from contextlib import closing

import pytest
import torch

from warmkiln_service.scheduling.device_thread import DeviceThread


def test_work_runs_in_order_on_one_thread_and_outlives_failures_and_cancellations():
    ran, may_start = [], threading.Event()
    with closing(DeviceThread(torch.get_num_threads())) as device:
        device.submit(may_start.wait)
        waiting = [device.submit(lambda at=at: ran.append(at)) for at in range(3)]
        assert waiting[1].cancel()
        may_start.set()
        with pytest.raises(ZeroDivisionError):
            device.call(lambda: 1 / 0)
        assert ran == [0, 2]
        assert isinstance(device.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
        assert device.call(threading.current_thread) is not threading.current_thread()
    with pytest.raises(RuntimeError, match="has ended"):
        device.call(list)
