"""The peers: which compete on which device, and how they are found."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import peers


@dataclass(frozen=True)
class Peer:
    title: str
    devices: tuple[str, ...]
    module: str  # has version(), and fails to import where the peer is missing
    function: str = "ways"
    can_be_capped: bool = True

    def ways(self, model: "peers.Model") -> Iterator["peers.Call"]:
        import peers

        if model.dy is not None and self.module != "peers":
            raise peers.UnsupportedError("only its forward is timed")
        yield from getattr(importlib.import_module(self.module), self.function)(model)


PEERS = {
    "eager": Peer("PyTorch", ("cpu", "cuda"), "peers", "eager"),
    "compile": Peer("torch.compile", ("cpu", "cuda"), "peers", "compiled"),
    "onnxruntime": Peer("ONNX Runtime", ("cpu",), "peer_onnxruntime", can_be_capped=False),
    "onednn": Peer("oneDNN", ("cpu",), "peer_onednn"),
    "liger": Peer("Liger-Kernel", ("cuda",), "peer_liger"),
    "cudnn": Peer("cuDNN", ("cuda",), "peer_cudnn"),
}

# The libraries read these when they load.
ISA_CAPS = {
    "avx2": {
        "NORMFUSE_CPU_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }
}


def counts(peer: str, isa: str | None) -> bool:
    return isa is None or PEERS[peer].can_be_capped


def find(device: str) -> tuple[dict[str, str], set[str]]:
    """The version of each of the device's peers or why it has none, and those that are missing."""
    if device == "cpu":
        import onednn

        onednn.load_early()
    versions, missing = {}, set()
    for name, peer in PEERS.items():
        if device in peer.devices:
            try:
                versions[name] = importlib.import_module(peer.module).version()
            except (ImportError, OSError) as error:
                versions[name] = f"missing ({error})"
                missing.add(name)
    return versions, missing
