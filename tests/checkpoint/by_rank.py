"""NeMo's legacy GPT and Meta's Llama as their ranks compute them.

Each rank's weights are drawn at random and never merged, so these share nothing with the converter.
"""

import json

import torch
import torch.nn.functional as F
import yaml

from tests.checkpoint.common import IDS, pack

HIDDEN, HEADS, HEAD_SIZE, WIDTH, VOCABULARY, LAYERS = 64, 8, 8, 20, 48, 4


def _random(*shape):
    return 0.2 * torch.randn(shape)


def _attend(q, k, v):
    """Each is [position, head, size]."""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def _turns(size, base):
    angles = torch.arange(IDS.shape[1])[:, None, None] * base ** -(torch.arange(0, size, 2) / size)
    return torch.polar(torch.ones(()), angles)


class LegacyNemo:
    def __init__(self, tp=1, pp=1, **settings):
        self.tp, self.pp = tp, pp
        self.config = {
            "tensor_model_parallel_size": tp,
            "pipeline_model_parallel_size": pp,
            "num_layers": LAYERS,
            "hidden_size": HIDDEN,
            "ffn_hidden_size": WIDTH,
            "num_attention_heads": HEADS,
            "encoder_seq_length": 16,
            "max_position_embeddings": "${.encoder_seq_length}",
            "make_vocab_size_divisible_by": 4,
            "activation": "fast-swiglu",
            "bias": False,
            "normalization": "rmsnorm",
            "position_embedding_type": "rope",
            "share_embeddings_and_output_weights": True,
            "an_unknown_setting": {"of": ["some", "fork"]},
            **settings,
        }
        torch.manual_seed(0)
        self.embedding = [_random(VOCABULARY // tp, HIDDEN) for _ in range(tp)]
        self.positions, self.final_norm = _random(16, HIDDEN), self._norm("final_layernorm")
        self.layers = [self._layer() for _ in range(LAYERS)]

    def _norm(self, name):
        kind = self.config["normalization"]
        weight = {f"{name}.weight": _random(HIDDEN) + (kind != "layernorm1p")}
        return weight if kind == "rmsnorm" else {**weight, f"{name}.bias": _random(HIDDEN)}

    def _layer(self):
        activation, bias = self.config["activation"], self.config["bias"]
        inner, width = HIDDEN // self.tp, WIDTH // self.tp
        rows = {"self_attention.query_key_value": 3 * inner}
        rows["mlp.dense_h_to_4h"] = width * (2 if activation.startswith("fast-") else 1)
        rows |= {"mlp.dense_h_to_4h_2": width} if activation in ("swiglu", "geglu", "reglu") else {}
        columns = {"self_attention.dense": inner, "mlp.dense_4h_to_h": width}
        whole = self._norm("input_layernorm") | self._norm("post_attention_layernorm")
        whole |= {f"{name}.bias": _random(HIDDEN) for name in columns if bias}
        return [
            whole
            | {f"{name}.weight": _random(size, HIDDEN) for name, size in rows.items()}
            | {f"{name}.bias": _random(size) for name, size in rows.items() if bias}
            | {f"{name}.weight": _random(HIDDEN, size) for name, size in columns.items()}
            for _ in range(self.tp)
        ]

    def files(self):
        files = {"model_config.yaml": yaml.safe_dump(self.config).encode()}
        for rank in range(self.tp):
            for stage in range(self.pp):
                folder = f"mp_rank_{rank:02d}/" if self.tp > 1 else ""
                folder = f"tp_rank_{rank:02d}_pp_rank_{stage:03d}/" if self.pp > 1 else folder
                files[f"{folder}model_weights.ckpt"] = self.state(rank, stage)
        return files

    def state(self, rank, stage):
        count, state = LAYERS // self.pp, {}
        for n, layer in enumerate(self.layers[stage * count :][:count]):
            state |= {f"encoder.layers.{n}.{name}": value for name, value in layer[rank].items()}
        if self.config["position_embedding_type"] == "rope":
            state["rotary_pos_emb.inv_freq"] = 10000 ** -(torch.arange(0, 8, 2) / 8)
        elif stage == 0:
            state["embedding.position_embeddings.weight"] = self.positions
        if stage == 0:
            state["embedding.word_embeddings.weight"] = self.embedding[rank]
        if stage == self.pp - 1:
            state |= {f"encoder.{name}": value for name, value in self.final_norm.items()}
        state = {f"model.language_model.{name}": value for name, value in state.items()}
        if stage == self.pp - 1 and stage:
            state["model.word_embeddings.weight"] = self.embedding[rank]
        return state

    def save(self, path, mode="w"):
        return pack(path, self.files(), mode)

    def logits(self):
        x = torch.cat(self.embedding)[IDS[0]]
        if self.config["position_embedding_type"] == "learned_absolute":
            x = x + self.positions[: len(x)]
        for ranks in self.layers:
            for norm, block, out in (
                ("input_layernorm", self._attention, "self_attention.dense"),
                ("post_attention_layernorm", self._mlp, "mlp.dense_4h_to_h"),
            ):
                h = self._normed(x, ranks[0], norm)
                x = x + sum(F.linear(block(h, w), w[f"{out}.weight"]) for w in ranks)
                x = x + ranks[0].get(f"{out}.bias", 0)
        x = self._normed(x, self.final_norm, "final_layernorm")
        return torch.cat([F.linear(x, rows) for rows in self.embedding], 1)[None]

    def _normed(self, x, weights, name):
        kind, weight = self.config["normalization"], weights[f"{name}.weight"]
        if kind == "rmsnorm":
            return F.rms_norm(x, [HIDDEN], weight, 1e-5)
        return F.layer_norm(x, [HIDDEN], weight + (kind == "layernorm1p"), weights[f"{name}.bias"])

    @staticmethod
    def _linear(x, weights, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def _attention(self, x, weights):
        mixed = self._linear(x, weights, "self_attention.query_key_value")
        if self.config.get("megatron_legacy"):
            q, k, v = mixed.view(len(x), 3, -1, HEAD_SIZE).unbind(1)
        else:
            q, k, v = mixed.view(len(x), -1, 3, HEAD_SIZE).unbind(2)
        return _attend(self._rotated(q), self._rotated(k), v)

    def _rotated(self, x):
        if self.config["position_embedding_type"] != "rope":
            return x
        size = int(HEAD_SIZE * self.config.get("rotary_percentage", 1))
        turned = torch.complex(*x[..., :size].chunk(2, -1)) * _turns(size, 10000)
        return torch.cat([turned.real, turned.imag, x[..., size:]], -1)

    def _mlp(self, x, weights):
        name, first = self.config["activation"], self._linear(x, weights, "mlp.dense_h_to_4h")
        fused = self.config["bias"] and self.config.get("bias_activation_fusion", True)
        gelu = torch.nn.GELU("tanh" if fused else "none")
        if not name.endswith("glu"):
            return gelu(first) if name == "gelu" else F.relu(first) ** 2
        if name.startswith("fast-"):
            gate, up = first.chunk(2, -1)
        else:
            gate, up = first, self._linear(x, weights, "mlp.dense_h_to_4h_2")
        return {"swiglu": F.silu, "geglu": gelu, "reglu": F.relu}[name.split("-")[-1]](gate) * up


class MetaLlama:
    KV_HEADS, THETA = 2, 300.0

    def __init__(self, tp, embedding_dim):
        torch.manual_seed(0)
        self.embedding_dim = embedding_dim
        self.ranks = [{} for _ in range(tp)]
        embedding = [VOCABULARY, HIDDEN]
        embedding[embedding_dim] //= tp
        self._add("tok_embeddings", embedding, tp)
        self._add("output", [VOCABULARY // tp, HIDDEN], tp)
        self._add("norm", [HIDDEN], 1)
        groups = min(tp, self.KV_HEADS)
        for n in range(2):
            self._add(f"layers.{n}.attention.wq", [HIDDEN // tp, HIDDEN], tp)
            self._add(f"layers.{n}.attention.wo", [HIDDEN, HIDDEN // tp], tp)
            self._add(f"layers.{n}.feed_forward.w2", [HIDDEN, WIDTH // tp], tp)
            for kv, mlp, norm in (("wk", "w1", "attention_norm"), ("wv", "w3", "ffn_norm")):
                rows = self.KV_HEADS // groups * HEAD_SIZE
                self._add(f"layers.{n}.attention.{kv}", [rows, HIDDEN], groups)
                self._add(f"layers.{n}.feed_forward.{mlp}", [WIDTH // tp, HIDDEN], tp)
                self._add(f"layers.{n}.{norm}", [HIDDEN], 1)

    def _add(self, name, shape, distinct):
        """Views of one storage, as in some releases."""
        values = _random(distinct, *shape) + (len(shape) == 1)
        for rank, weights in enumerate(self.ranks):
            weights[f"{name}.weight"] = values[rank * distinct // len(self.ranks)]

    def save(self, folder):
        folder.mkdir()
        params = {"dim": HIDDEN, "n_layers": 2, "n_heads": HEADS, "n_kv_heads": self.KV_HEADS}
        params |= {"vocab_size": -1, "norm_eps": 1e-5, "rope_theta": self.THETA}
        (folder / "params.json").write_text(json.dumps(params))
        for rank, weights in enumerate(self.ranks):
            torch.save(
                {**weights, "rope.freqs": torch.ones(4)}, folder / f"consolidated.0{rank}.pth"
            )
        return folder

    def logits(self):
        def each(x, name):
            return [F.linear(x, weights[f"{name}.weight"]) for weights in self.ranks]

        def summed(parts, name):
            return sum(map(F.linear, parts, (weights[f"{name}.weight"] for weights in self.ranks)))

        def normed(x, name):
            return F.rms_norm(x, [HIDDEN], self.ranks[0][f"{name}.weight"], 1e-5)

        def rotated(x):
            pairs = torch.view_as_complex(x.view(len(x), -1, HEAD_SIZE // 2, 2))
            return torch.view_as_real(pairs * _turns(HEAD_SIZE, self.THETA)).flatten(2)

        x = torch.cat([w["tok_embeddings.weight"] for w in self.ranks], self.embedding_dim)[IDS[0]]
        for n in range(2):
            h = normed(x, f"layers.{n}.attention_norm")
            qkv = zip(*(each(h, f"layers.{n}.attention.w{name}") for name in "qkv"), strict=True)
            heads = [
                _attend(rotated(q), rotated(k), v.view(len(x), -1, HEAD_SIZE)) for q, k, v in qkv
            ]
            x = x + summed(heads, f"layers.{n}.attention.wo")
            h = normed(x, f"layers.{n}.ffn_norm")
            gates, ups = (each(h, f"layers.{n}.feed_forward.{name}") for name in ("w1", "w3"))
            x = x + summed(map(torch.mul, map(F.silu, gates), ups), f"layers.{n}.feed_forward.w2")
        return torch.cat(each(normed(x, "norm"), "output"), 1)[None]
