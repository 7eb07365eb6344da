"""keelway.client, as programs that stay running use it."""

import pickle

import pytest

from keelway.client import Client, RpcError


@pytest.fixture
def client(target):
    with Client(target.socket_path) as client:
        yield client


def test_an_upgrade_between_calls_goes_unnoticed(target, client):
    client.bdev_null_create(name="Before", num_blocks=8, block_size=512)
    target.upgrade()
    client.bdev_null_create(name="After", num_blocks=8, block_size=512)
    assert {each["name"] for each in client.bdev_get_bdevs()} == {"Before", "After"}


def test_the_reply_to_an_interrupted_call_is_dropped(client, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Client, "_receive_line", interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.spdk_get_version()
    assert client.bdev_get_bdevs() == []


def test_batches(client):
    assert client.call_batch([]) == []
    listed, refused = client.call_batch([("bdev_get_bdevs", None), ("no_such", {})])
    assert (listed, type(refused)) == ([], RpcError)
    copy = pickle.loads(pickle.dumps(refused))
    assert (copy.code, copy.message, str(copy)) == (-32601, refused.message, str(refused))
