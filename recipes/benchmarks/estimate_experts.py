"""Print an estimate, not a measurement, of each GPU's memory and a step's time with expert parallelism, in Markdown.

    python recipes/benchmarks/estimate_experts.py

The base is in int4, with rank-16 adapters on every projection and expert. Each GPU takes 4x2048 tokens in int8, and
recomputes every layer. Routing is even, a GPU sends at its link's rate, with no latency, and nothing overlaps.
"""

from dataclasses import dataclass
from math import comb

from estimate_scaling import CODEC_SECONDS_PER_VALUE, LINKS

TOKENS, LENGTH, RANK = 8192, 2048, 16
WEIGHT_BYTES = 4.75 / 8
TRAINED_BYTES = 20  # a float32 weight, its gradient summed and for one pass, and AdamW's two moments
BLOCK = 128  # codes that share a 4-byte scale

Matrices = list[tuple[int, int]]  # inputs and outputs


def weights_of(matrices: Matrices) -> int:
    return sum(inputs * outputs for inputs, outputs in matrices)


def edges_of(matrices: Matrices) -> int:
    """Their adapters' parameters for each rank, and also the values that a token brings to them and takes away."""
    return sum(map(sum, matrices))


def mlp(hidden: int, inner: int) -> Matrices:
    return [(hidden, inner), (hidden, inner), (inner, hidden)]


@dataclass(frozen=True)
class Mixture:
    hidden: int
    vocabulary: int
    layers: int
    attention: Matrices
    score_width: int  # of all query heads and their values
    experts: int
    inner: int
    choices: int = 8
    open_share: float = 1.0  # of the experts, those in the groups that one token may choose from
    shared_inner: int = 0
    dense_layers: int = 0
    dense_inner: int = 0

    @property
    def sparse_layers(self) -> int:
        return self.layers - self.dense_layers

    @property
    def expert(self) -> Matrices:
        return [(self.hidden, 2 * self.inner), (self.inner, self.hidden)]

    @property
    def beside_experts(self) -> Matrices:
        return self.attention + (mlp(self.hidden, self.shared_inner) if self.shared_inner else [])

    @property
    def dense_layer(self) -> Matrices:
        return self.attention + mlp(self.hidden, self.dense_inner)

    @property
    def rest(self) -> Matrices:
        return self.sparse_layers * self.beside_experts + self.dense_layers * self.dense_layer

    @property
    def multiply_adds(self) -> int:
        """Of one token, forward."""
        routed = self.sparse_layers * self.choices * weights_of(self.expert)
        scores = self.layers * self.score_width * LENGTH // 2
        return routed + weights_of(self.rest) + scores + self.hidden * self.vocabulary

    def reached(self, gpus: int) -> float:
        """How many GPUs hold any of a token's choices, on average."""
        candidates, own = round(self.open_share * self.experts), self.experts // gpus
        return gpus * self.open_share * (1 - comb(candidates - own, self.choices) / comb(candidates, self.choices))


def qwen3(hidden: int, layers: int, heads: int, inner: int) -> Mixture:
    attention = [(hidden, 128 * heads), (hidden, 512), (hidden, 512), (128 * heads, hidden)]
    return Mixture(hidden, 151936, layers, attention, score_width=256 * heads, experts=128, inner=inner)


DEEPSEEK_V3 = Mixture(
    hidden=7168,
    vocabulary=129280,
    layers=61,
    attention=[(7168, 1536), (1536, 128 * 192), (7168, 576), (512, 128 * 256), (128 * 128, 7168)],
    score_width=128 * (192 + 128),
    experts=256,
    inner=2048,
    open_share=4 / 8,
    shared_inner=2048,
    dense_layers=3,
    dense_inner=18432,
)
RUNS = {"Qwen3-235B-A22B": (qwen3(4096, 94, 64, 1536), 8), "DeepSeek-V3": (DEEPSEEK_V3, 16)}

# Measured on an H200: Qwen3-30B-A3B's whole shape at 4x2048:ckpt. docs/experts-reference.md has the command.
SECONDS_PER_MULTIPLY_ADD = 1 / 19358 / qwen3(2048, 48, 32, 768).multiply_adds


def memory(model: Mixture, gpus: int) -> list[float]:
    """In bytes, as the table's columns."""
    own_experts, table = model.sparse_layers * model.experts // gpus, 2 * model.hidden * model.vocabulary
    experts = own_experts * weights_of(model.expert) * WEIGHT_BYTES
    adapters = (own_experts * edges_of(model.expert) + edges_of(model.rest)) * RANK * TRAINED_BYTES
    # One layer works at a time. All that its matmuls and its exchanges read and write counts, and so do the gradients.
    exchanged = 2 * model.reached(gpus) * model.hidden
    working = 2 * (edges_of(model.beside_experts) + model.choices * edges_of(model.expert) + exchanged)
    activations = 2 * TOKENS * (model.layers * model.hidden + working)

    rest = weights_of(model.rest) * WEIGHT_BYTES + 2 * table
    gathered = 2 * (table + 2 * weights_of(model.dense_layer) * WEIGHT_BYTES)  # as the memory plan counts it
    always = experts + adapters + activations
    return [experts, rest, adapters, activations, always + rest, always + rest / gpus + gathered]


def compute_seconds(model: Mixture) -> float:
    return TOKENS * model.multiply_adds * SECONDS_PER_MULTIPLY_ADD


def step_seconds(model: Mixture, gpus: int, link: float, codec: str) -> float:
    outward, back = 3, 2 + bool(model.shared_inner)  # trips: forward, recomputing and backward
    rows = TOKENS * model.sparse_layers * model.reached(gpus)
    row_bytes = 2 * model.hidden if codec == "none" else model.hidden // BLOCK * (BLOCK + 4)
    exchanged = rows * ((outward + back) * row_bytes + outward * 8 * model.choices)
    sent = (exchanged + 2 * 4 * RANK * edges_of(model.rest)) * (gpus - 1) / gpus
    coding = rows * (outward + back) * model.hidden * CODEC_SECONDS_PER_VALUE[codec]
    return compute_seconds(model) + coding + sent / link


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def print_head(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def main() -> None:
    print_head("Model", "GPUs", "Experts", "Rest of the base", "Adapters", "Activations", "All, DDP", "All, FSDP2")
    for name, (model, gpus) in RUNS.items():
        print_row(name, gpus, *(f"{size / 2**30:.1f}" for size in memory(model, gpus)))
    print()
    print_head("Model", "Link", "Compute", "`none`", "`fp8`", "`int8`", "`int8` saves")
    for name, (model, gpus) in RUNS.items():
        for link, rate in LINKS.items():
            none, fp8, int8 = (step_seconds(model, gpus, rate, codec) for codec in CODEC_SECONDS_PER_VALUE)
            times = (f"{seconds:.1f}" for seconds in (compute_seconds(model), none, fp8, int8))
            print_row(name, link, *times, f"{1 - int8 / none:.0%}")


if __name__ == "__main__":
    main()
