from harl.core.installed_tvm import Host, installed_host

if installed_host() is Host.ANSOR:
    from tests.search_policies.ansor.fixtures import in_process, rpc_runner, timings  # noqa: F401
