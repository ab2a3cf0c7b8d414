import socket

import pytest

from tokenloom.serving.ports import stop_listening


def test_a_port_that_stops_listening_keeps_its_connections_and_leaves_other_ports_alone():
    with (
        socket.create_server(("127.0.0.1", 0)) as closing,
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.create_connection(address := closing.getsockname()) as client,
        closing.accept()[0] as accepted,
    ):
        stop_listening(f"127.0.0.1:{address[1]}")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        socket.create_connection(other.getsockname()).close()
        client.sendall(b"x")
        assert accepted.recv(1) == b"x"
