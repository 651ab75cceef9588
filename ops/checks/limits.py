"""The sizes that the attention ops accept."""

from prefixattn.kernels.attention import records

MAX_CONTEXT = records.MAX_CONTEXT
MAX_REQUESTS = 4096
MAX_TOKENS = 1 << 24  # fresh tokens in one call; the planners count slots in int32
MAX_PAGES = (1 << 31) - 1
MAX_GROUP = 64
MAX_DIM = 256
WORKSPACE_BYTES = 256 << 20  # of partial states; past it the planners share and split less


def check_dim(name: str, dim: int) -> None:
    if dim % 8 or not 0 < dim <= MAX_DIM:
        raise ValueError(f"{name}: the head dim must be a multiple of 8 up to {MAX_DIM}, got {dim}")


def check_heads(q_name: str, q_heads: int, kv_name: str, kv_heads: int) -> None:
    if kv_heads < 1 or q_heads % kv_heads or not 0 < q_heads // kv_heads <= MAX_GROUP:
        raise ValueError(
            f"the heads of {q_name} must be a multiple of those of {kv_name}, from 1 to {MAX_GROUP} times as many; "
            f"got {q_heads} and {kv_heads}"
        )


def check_window(window: int | None, causal: bool) -> None:
    if window is not None and window < 1:
        raise ValueError(f"window counts a token's own key, so it must be at least 1, or None; got {window}")
    if window is not None and not causal:
        raise ValueError("window needs causal=True")
