"""A small random Llama: its files, and its logits in float64, token by token."""

import json
import math
import random
import struct
from pathlib import Path
from typing import Any

Vector = list[float]


def encode(values: Vector, dtype: str) -> bytes:
    if dtype == "BF16":
        return b"".join(struct.pack("<f", value)[2:] for value in values)
    return struct.pack(f"<{len(values)}{'f' if dtype == 'F32' else 'e'}", *values)


def dot(a: Vector, b: Vector) -> float:
    return math.fsum(x * y for x, y in zip(a, b, strict=True))


def split(values: Vector, size: int) -> list[Vector]:
    return [values[start : start + size] for start in range(0, len(values), size)]


class TinyModel:
    def __init__(self, dtype: str, **changes: Any) -> None:  # noqa: ANN401
        self.config: dict[str, Any] = {
            "model_type": "llama",
            "vocab_size": 53,
            "hidden_size": 24,
            "intermediate_size": 35,
            "num_hidden_layers": 2,
            "num_attention_heads": 6,
            "max_position_embeddings": 100,
            "rms_norm_eps": 0.01,
            **changes,
        }
        heads = self.config["num_attention_heads"]
        self.head_width: int = self.config.get("head_dim", self.config["hidden_size"] // heads)
        self.group: int = heads // self.config.get("num_key_value_heads", heads)

        # Every dtype holds these multiples of 1/256 exactly.
        generator = random.Random(dtype)
        self.weights: dict[str, Vector] = {}
        self.header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self.data = b""
        for module, shape in self.shapes().items():
            least, most = (128, 256) if len(shape) == 1 else (-100, 100)
            values = [generator.randint(least, most) / 256 for _ in range(math.prod(shape))]
            self.weights[module] = values
            begin = len(self.data)
            self.data += encode(values, dtype)
            entry = {"dtype": dtype, "shape": shape, "data_offsets": [begin, len(self.data)]}
            self.header[f"{module}.weight"] = entry

    def shapes(self) -> dict[str, list[int]]:
        width, mlp_width = self.config["hidden_size"], self.config["intermediate_size"]
        query_width = self.config["num_attention_heads"] * self.head_width
        shapes = {"model.embed_tokens": [self.config["vocab_size"], width], "model.norm": [width]}
        if not self.config.get("tie_word_embeddings"):
            shapes["lm_head"] = shapes["model.embed_tokens"]
        layer = {
            "input_layernorm": [width],
            "self_attn.q_proj": [query_width, width],
            "self_attn.k_proj": [query_width // self.group, width],
            "self_attn.v_proj": [query_width // self.group, width],
            "self_attn.o_proj": [width, query_width],
            "post_attention_layernorm": [width],
            "mlp.gate_proj": [mlp_width, width],
            "mlp.up_proj": [mlp_width, width],
            "mlp.down_proj": [width, mlp_width],
        }
        for index in range(self.config["num_hidden_layers"]):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes

    def write(self, folder: Path, misalignment: int = 0) -> None:
        header = json.dumps(self.header).encode()
        header += b" " * (-len(header) % 8 + misalignment)
        (folder / "config.json").write_text(json.dumps(self.config))
        (folder / "model.safetensors").write_bytes(
            struct.pack("<Q", len(header)) + header + self.data
        )

    def linear(self, module: str, x: Vector) -> Vector:
        return [dot(row, x) for row in split(self.weights[module], len(x))]

    def norm(self, module: str, x: Vector) -> Vector:
        root = math.sqrt(dot(x, x) / len(x) + self.config["rms_norm_eps"])
        return [v / root * w for v, w in zip(x, self.weights[module], strict=True)]

    def rotate(self, head: Vector, position: int) -> Vector:
        theta = self.config.get("rope_parameters", self.config).get("rope_theta", 10000)
        half = len(head) // 2
        turned = [
            complex(head[i], head[half + i]) * math.e ** (1j * position / theta ** (i / half))
            for i in range(half)
        ]
        return [z.real for z in turned] + [z.imag for z in turned]

    def attention(self, module: str, inputs: list[Vector]) -> list[Vector]:
        queries, keys, values = (
            [split(self.linear(f"{module}.{name}_proj", x), self.head_width) for x in inputs]
            for name in "qkv"
        )
        keys = [[self.rotate(key, at) for key in heads] for at, heads in enumerate(keys)]
        outputs = []
        for position, heads in enumerate(queries):
            attended = []
            for head, query in enumerate(heads):
                turned, shared = self.rotate(query, position), head // self.group
                scores = (dot(turned, key[shared]) for key in keys[: position + 1])
                shares = [math.exp(score / math.sqrt(self.head_width)) for score in scores]
                columns = zip(*(value[shared] for value in values[: position + 1]), strict=True)
                attended += [dot(shares, list(column)) / sum(shares) for column in columns]
            outputs.append(self.linear(f"{module}.o_proj", attended))
        return outputs

    def mlp(self, module: str, x: Vector) -> Vector:
        gate, up = (self.linear(f"{module}.{name}_proj", x) for name in ("gate", "up"))
        hidden = [g / (1 + math.exp(-g)) * u for g, u in zip(gate, up, strict=True)]
        return self.linear(f"{module}.down_proj", hidden)

    def logits(self, tokens: list[int]) -> list[Vector]:
        def add(a: Vector, b: Vector) -> Vector:
            return [x + y for x, y in zip(a, b, strict=True)]

        embedding = split(self.weights["model.embed_tokens"], self.config["hidden_size"])
        stream = [embedding[token] for token in tokens]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            normed = [self.norm(f"{layer}.input_layernorm", x) for x in stream]
            stream = list(map(add, stream, self.attention(f"{layer}.self_attn", normed)))
            normed = [self.norm(f"{layer}.post_attention_layernorm", x) for x in stream]
            stream = list(map(add, stream, (self.mlp(f"{layer}.mlp", x) for x in normed)))
        output = "lm_head" if "lm_head" in self.weights else "model.embed_tokens"
        return [self.linear(output, self.norm("model.norm", x)) for x in stream]
