import contextlib
import http.client
import pickle
import ssl

import pytest
import trustme

import shuffled
from shuffled.base.units import MIB
from tests.support import Proxy, assert_whole, cli, cli_error, fill, free_port, noise


def issue(folder):
    """A CA, and a certificate that names no address."""
    folder.mkdir()
    authority = trustme.CA()
    leaf = authority.issue_cert("shuffled.invalid")
    pems = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    return {f"tls_{name}": folder / name for name in pems}


def flags(files):
    return [f"--{name.replace('_', '-')}={path}" for name, path in files.items()]


@pytest.fixture
def files(tmp_path):
    return issue(tmp_path / "ours")


@pytest.mark.usefixtures("over_tcp")
def test_everything_works_under_tls_and_nothing_is_in_the_clear(daemons, stack, files):
    registry = daemons.start(*flags(files))
    join = ["--join", registry.address, *flags(files)]
    daemons.start(*join)
    daemons.start(*join, "--advertise", f"127.0.0.1:{free_port()}", "--name", "relayed")
    proxy = stack.enter_context(Proxy(registry.address))
    proxy.recording = bytearray()
    client = daemons.connect(proxy, tls_ca=files["tls_ca"], node="relayed")
    assert_whole(pickle.loads(pickle.dumps(fill(client, replicas=3))))
    proxy.spoil("up", 5 * MIB, "flip")
    client.put("secret name", data := b"secret data" + noise(20 * MIB), replicas=2)
    assert client.get("secret name") == data
    assert len(proxy.recording) > 5 * MIB  # after the flip, the write may take another node
    assert b"secret" not in proxy.recording


async def test_a_local_cluster_and_an_own_node_take_tls_on_any_loop(new_cluster, files):
    cluster, client = new_cluster(**files)
    with cluster.connect(serve=True) as own:
        own.put("v", data := noise(20 * MIB))
    options = {"token": cluster.token, "tls_ca": files["tls_ca"]}
    async with await shuffled.aio.connect(cluster.address, **options) as other:
        await other.put("w", await other.get("v"))
    assert client.get("w") == data


def test_each_way_of_getting_tls_wrong_is_named(daemons, files, tmp_path):
    secure, plain, theirs = (
        daemons.start(*flags(files)),
        daemons.start(),
        issue(tmp_path / "theirs"),
    )
    for registry, ca, message in (
        (secure, None, "it needs TLS"),
        (secure, theirs["tls_ca"], "not trusted"),
        (plain, files["tls_ca"], "does not speak TLS"),
    ):
        with pytest.raises(shuffled.AuthError, match=message):
            daemons.connect(registry, tls_ca=ca)
    with pytest.raises(shuffled.AuthError, match="different tokens"):
        daemons.connect(secure, tls_ca=files["tls_ca"], token="wrong")
    assert "all three" in cli_error("serve", f"--tls-cert={files['tls_cert']}")
    mismatched = flags({**files, "tls_key": theirs["tls_key"]})
    assert "--tls-key" in cli_error("serve", "--listen", "127.0.0.1:0", *mismatched)
    foreign = flags({**theirs, "tls_ca": files["tls_ca"]})
    assert "with --tls-ca" in cli_error("serve", "--listen", "127.0.0.1:0", *foreign)
    assert "cannot be used" in cli_error("ls", "--tls-ca", files["tls_key"])
    report = cli("doctor", "--registry", secure.address, check=False).stdout
    assert "FAULT access" in report
    assert "--tls-ca" in report


def test_probes_work_with_and_without_tls(daemons, files):
    port = daemons.start(*flags(files)).port
    context = ssl.create_default_context(cafile=files["tls_ca"])
    context.check_hostname = False
    for web in (
        http.client.HTTPSConnection("127.0.0.1", port, timeout=30, context=context),
        http.client.HTTPConnection("127.0.0.1", port, timeout=30),
    ):
        with contextlib.closing(web):
            web.request("GET", "/readyz")
            assert web.getresponse().read() == b"ok\n"
