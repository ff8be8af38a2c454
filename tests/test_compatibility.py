"""What was written against a release, or stored by one, keeps working."""

import platform
import shutil

import pytest

from tests.fixtures.bf4e84c import script
from tests.helpers import ENVIRONMENT, FIXTURES

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="its files are for x86-64"),
    pytest.mark.filterwarnings("ignore:This (kernel|network) was tuned for"),
]


@pytest.fixture(autouse=True)
def _in_a_copy(shared_server, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "bf4e84c", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])


@pytest.mark.parametrize(
    "part",
    [
        script.an_operators_folder_opens_whole,
        script.it_resumes_from_the_saved_model,
        script.an_exported_network_runs,
        script.a_networks_folder_gives_its_schedules,
        script.torch_compile_takes_its_options,
        script.metaschedule_takes_the_five_classes,
        script.bad_input_is_a_harl_error,
    ],
)
def test_a_program_of_bf4e84c_runs(part):
    part()


def test_its_commands_run(rack, command, monkeypatch):
    monkeypatch.setattr(script, "command", command)
    rack.add()
    script.the_command_takes_its_flags(rack.rpc.host, rack.rpc.port, rack.rpc.keys[0])
