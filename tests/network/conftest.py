from tests.measure.rpc.conftest import rack  # noqa: F401
