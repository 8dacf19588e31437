"""SIGHUP reloads and SIGTERM drains, in a process of its own."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.marks import slow_but
from tests.support.pictures import outcomes
from tests.support.servers import eventually, free_address, health, metric
from warmkiln import UnavailableError
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.models.sources.weight_store import open_weight_store

pytestmark = pytest.mark.parametrize("site", ["disk"], indirect=True)


def test_sighup_reads_the_config_again_and_keeps_serving_if_it_is_bad(fleet, tmp_path):
    (config := tmp_path / "warmkiln.toml").write_text('models.a = "demo"')
    replica = fleet.replica("a", fleet.cache().address, f"--config={config}")
    config.write_text('models.b = "demo"\n[[warmup]]\nsizes = "64x64"')
    replica.signal(signal.SIGHUP)
    eventually(lambda: [each.name for each in replica.client.list_models()] == ["b"])
    for text, cause in (("models.c = ", "not valid TOML"), ("", "names no model")):
        config.write_text(text)
        replica.signal(signal.SIGHUP)
        eventually(lambda cause=cause: cause in replica.log.read_text())
    assert outcomes(replica.draw(width=64, height=64, miss_policy="fail").engines) == ["LOADED"] * 2


@pytest.mark.parametrize(
    "ending", slow_but(["finishes", "times out", "is told twice"], "finishes", "times out")
)
def test_sigterm_refuses_new_requests_and_waits_for_those_under_way(fleet, ending):
    seconds = 1 if ending == "times out" else 300
    replica = fleet.replica("a", fleet.cache().address, f"--drain-seconds={seconds}")
    fleet.hold("a")
    with ThreadPoolExecutor(1) as caller, grpc.insecure_channel(replica.address) as channel:
        waiting = caller.submit(replica.draw)
        eventually(fleet.builds)
        replica.signal(signal.SIGTERM)
        if ending != "times out":
            eventually(lambda: health(channel) == "NOT_SERVING")
            with pytest.raises(UnavailableError, match="draining"):
                replica.draw(miss_policy="eager")
            assert health(channel, "liveness") == "SERVING"
        if ending == "finishes":
            fleet.hold()
            assert waiting.result().images
        elif ending == "is told twice":
            replica.signal(signal.SIGTERM)
        assert isinstance(waiting.exception(60), UnavailableError) == (ending != "finishes")
    replica.process.join(60)
    assert replica.process.exitcode == 0


def test_sigterm_waits_for_a_request_that_is_opening_a_checkpoint(fleet, tmp_path):
    shutil.copytree(DEMO_FOLDER, tmp_path / "models/mix")
    flags = f"--model-dir={tmp_path / 'models'}", f"--metrics-listen={(pages := free_address())}"
    replica = fleet.replica("a", fleet.cache().address, *flags, "--backend=eager")
    with ThreadPoolExecutor(1) as caller:
        with open_weight_store(fleet.site.home / "a"):  # its lock holds the opening up
            waiting = caller.submit(replica.draw)
            eventually(lambda: metric(pages, "warmkiln_calls_open"))
            replica.client.server_info()  # the request has been read by now
            replica.signal(signal.SIGTERM)
            eventually(lambda: "draining" in replica.log.read_text())
        assert waiting.result().images
    assert "draining, with 1 requests" in replica.log.read_text()
