"""LoHa and LoKr (Yeh et al., 2023): the Hadamard or the Kronecker product of two matrices."""

from collections.abc import Mapping

import torch
from torch import Tensor

Pieces = Mapping[str, Tensor]
PIECE = r"(?:hada|lokr)_(?:w[12](?:_[ab])?|t[12])"


def own_pieces(pieces: Pieces) -> dict[str, Tensor]:
    return {name: each for name, each in pieces.items() if name.startswith(("hada_", "lokr_"))}


def is_whole(pieces: Pieces) -> bool:
    """Whether they are two matrices of one kind, each given whole or as its factors."""
    kinds = {name[:4] for name in pieces}
    forms = ({name[5:].replace(side, "") for name in pieces if side in name} for side in "12")
    known = {"w"}, {"w_a", "w_b"}, {"w_a", "w_b", "t"}
    return len(kinds) == 1 and all(each in known for each in forms)


def factor(pieces: Pieces, alpha: Tensor | None) -> float:
    """A LoKr with two whole matrices has no rank, and its alpha means nothing."""
    ranks = [len(each) for name, each in sorted(pieces.items()) if name.endswith("_b")]
    return float(alpha) / ranks[-1] if ranks and alpha is not None else 1.0


def multiplied(pieces: Pieces) -> Tensor:
    kind = next(iter(pieces))[:4]
    first, second = (_matrix(pieces, kind, side).flatten(1).contiguous() for side in "12")
    if kind == "lokr":
        return torch.kron(first, second)
    return first * second.view_as(first)


def _matrix(pieces: Pieces, kind: str, side: str) -> Tensor:
    if (whole := pieces.get(f"{kind}_w{side}")) is not None:
        return whole
    up, down = (pieces[f"{kind}_w{side}_{each}"].flatten(1) for each in "ab")
    if (core := pieces.get(f"{kind}_t{side}")) is None:
        return up @ down
    return torch.einsum("abk,ao,bi->oik", core.flatten(2), up, down)  # Tucker's form
