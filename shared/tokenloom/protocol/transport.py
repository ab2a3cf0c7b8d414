"""The gRPC settings that both ends of a connection must agree on."""

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 16 << 20
MAX_DETAIL_BYTES = 1500  # percent-encoding triples a byte, and past 8 KB a trailer may be dropped with its status
RETRY_HINT_KEY = "grpc-retry-pushback-ms"
LOADING_KEY = "tokenloom-loading-bin"  # in a session's initial metadata: the model that the worker is still loading
_NO_LIMIT = 2**31 - 1
CODE_KEY, PARAM_KEY = "tokenloom-error-code", "tokenloom-error-param"  # trailers: an error's `code` and `param`

GrpcOptions = list[tuple[str, int | str]]

# Answers have no limit: the logprobs of a long prompt are well past gRPC's default of 4 MiB.
CHANNEL_OPTIONS: GrpcOptions = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 2000),  # in gRPC's core this is the time allowed for connecting
    ("grpc.max_reconnect_backoff_ms", 1000),
]
WORKER_CHANNEL_OPTIONS: GrpcOptions = [
    *CHANNEL_OPTIONS,
    # These cover the time before a session's own pings begin, while the worker loads its model.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would get the old connection
    ("grpc.enable_http_proxy", 0),  # workers are never behind the proxy that a host uses for downloads
]


def status_details(error: Exception) -> str:
    return str(error).encode(errors="replace")[:MAX_DETAIL_BYTES].decode(errors="ignore")


def server_options(max_request_bytes: int, shared_port: bool = False) -> GrpcOptions:
    return [
        ("grpc.max_receive_message_length", max_request_bytes),
        ("grpc.so_reuseport", int(shared_port)),  # gRPC's default lets a second server share the port silently
        # Meshes and clients ping idle connections; by default that earns them a GOAWAY.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
        # A burst must meet our own admission control, which gives a retry hint. gRPC would shed it with bare CANCELLED.
        ("grpc.server.max_pending_requests", _NO_LIMIT),
        ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
        ("grpc.server_max_unrequested_time_in_server", 86_400),
    ]
