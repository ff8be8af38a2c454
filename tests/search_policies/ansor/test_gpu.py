"""A GPU's plans in Ansor's records, with TVM's own CUDA backend on the emulator's driver."""

import os
import subprocess
import sys

from harl.search_policies.ansor.expansion import carried_by
from harl.search_policies.ansor.logs import read_log
from tests.helpers import ENVIRONMENT
from tests.search_policies.ansor.support import records


def test_a_script_with_an_rpc_runner_records_plans_and_builds_a_right_network(emulated_gpus):
    emulated_gpus(80)
    command = [sys.executable, "-m", "tests.search_policies.ansor.gpu_script"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}, check=True)
    assert [result.error_no for _, result in records()] == [0] * 4
    plans = [each.plan for x in read_log("log.json") if (each := carried_by(x.steps))]
    assert [each.capability for each in plans] == [80, 80]
