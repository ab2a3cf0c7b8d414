"""The options of `tokenloom worker`, `doctor` and `plan`, beside the engine's."""

from dataclasses import dataclass

from tokenloom.config.device import device_name, dtype_name
from tokenloom.config.flags import file_path, integer, one_of, option, period, port_number
from tokenloom.sizes import parse_size


@dataclass(frozen=True)
class WorkerOptions:
    port: int = option(50061, "gRPC port; 0 takes a free one.", port_number, "PORT", heading="serving")
    http_port: int = option(8001, "Port for /metrics; 0 takes a free one.", port_number, "PORT")
    colocated: int = option(
        1, "Workers on this device. Each keeps to that share of the cores and the memory.", integer(1), "N"
    )
    numa_node: int | None = option(None, "Keep to this NUMA node's cores. Unset: any core.", integer(0), "N")
    role: str = option(
        "both",
        "prefill computes long prompts for others, decode leaves them to a prefill worker, and both does it all.",
        one_of("prefill", "decode", "both"),
        "ROLE",
    )
    transfer_timeout: float = option(
        5.0, "If a worker that sends blocks is silent for this long, they are computed here.", period, "SECONDS"
    )
    trust_network: bool = option(
        False,
        "Listen beyond loopback with no --worker-token or --tls-client-ca, since a mesh lets only routers in.",
        heading="security",
    )
    peer_tls_ca: str | None = option(
        None, "Authorities of other workers' certificates, to pull blocks. Unset: --tls-client-ca.", file_path, "FILE"
    )


@dataclass(frozen=True)
class DoctorOptions:
    device: str = option("auto", "auto, cpu, cuda, cuda:N or another torch device.", device_name, "DEVICE")
    dtype: str = option(
        "auto", "Type of weights and KV cache: bfloat16 (or auto), float16, float32.", dtype_name, "TYPE"
    )
    threads: int | None = option(None, "Compute threads. Unset: all the cores it may use.", integer(1, 1024), "N")
    batch_invariant: bool = option(True, "On a GPU, check and time the batch-invariant kernels.")


@dataclass(frozen=True)
class PlanOptions:
    device_memory: int | None = option(
        None, "Memory of each GPU, such as 80GiB; it implies --device cuda. Unset: this machine's.", parse_size, "SIZE"
    )
    host_memory: int | None = option(
        None, "Memory of the host or container. Unset: this machine's.", parse_size, "SIZE"
    )
    colocated: int = option(1, "Workers that share the device.", integer(1), "N")
    json: bool = option(False, "Print JSON, with sizes in bytes.")
