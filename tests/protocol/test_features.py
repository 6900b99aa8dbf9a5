import pytest

from shuffled.base.errors import ShuffledError
from shuffled.client.admin import Admin
from shuffled.client.core.session import Connector
from shuffled.protocol import codec, handshake
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Answer, Feature
from shuffled.protocol.features import Capabilities
from shuffled.protocol.node import Discard
from tests.limits import command_with
from tests.support import free_port

FUTURE = Feature("future", "9.0.0")


def test_a_hello_with_all_features_fits_the_limit_of_every_release():
    assert len(codec.pack(Answer(0, handshake.hello("registry", "token")))) <= 512


def test_a_hello_without_features_is_that_of_the_first_release():
    sent = codec.pack({"version": 1, "service": "node", "nonce": bytes(16), "has_token": False})
    assert codec.unpack(handshake.Hello, sent).capabilities == Capabilities("0.1.0", [])


@pytest.mark.parametrize("is_relayed", [False, True])
@pytest.mark.usefixtures("over_tcp")
async def test_a_request_that_a_peer_lacks_fails_at_once_and_names_both_releases(
    daemons, monkeypatch, is_relayed
):
    registry = daemons.start("--registry-only", command=command_with(VERSION="7.0.0"))
    hidden = ["--advertise", f"127.0.0.1:{free_port()}"] * is_relayed
    daemons.start(
        "--join", registry.address, "--name", "n", *hidden, command=command_with(VERSION="8.0.0")
    )
    connector = Connector(Admin(daemons.connect(registry)).options)
    session = connector.session()
    [node] = (status.info for status in await session.list_nodes())
    for request in (m.AskVersion, Discard):
        monkeypatch.setattr(request, "needs", FUTURE)

    with pytest.raises(
        ShuffledError, match=f"registry at {registry.address} runs shuffled 7.0.0, .* 9.0.0"
    ):
        await session.registry.call(m.AskVersion(), session.deadline("asking"))
    with pytest.raises(ShuffledError, match="node 'n' at .* runs shuffled 8.0.0, .* needs 9.0.0"):
        async with session.routes.connection(node, 10) as connection:
            await connection.call(Discard(node.incarnation, 1))
    assert connection.relayed == is_relayed
    assert session.counters.retries == 0
    await connector.close()
