"""The example in which Spark prepares features and torchrun trains on them."""

import pytest

from tests.engines.support import QUICK_JVM, need, need_java, run_example

need("spark,torch", "pyspark", "torch")
need_java()

import socket

from tests.support import TOKEN


@pytest.mark.exhaustive
def test_a_driver_that_reaches_only_the_registry_collects_the_model(daemons, stack):
    (closed := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
    registry = daemons.start("--registry-only")
    daemons.start("--join", registry.address, "--advertise", f"127.0.0.1:{closed.getsockname()[1]}")
    output = run_example(
        "spark_to_torch.py",
        SHUFFLED_REGISTRY=registry.address,
        SHUFFLED_TOKEN=TOKEN,
        SHUFFLED_SHARED_MEMORY="0",  # which would reach the node without its port
        JAVA_TOOL_OPTIONS=QUICK_JVM,
    )
    assert "relaying through the registry" in output
    assert "learnt 2.00 and -3.00" in output
