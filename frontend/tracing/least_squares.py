"""`torch.linalg.lstsq` by the pseudo-inverse. Export cannot trace it, as its residuals may be empty."""

from typing import Any

import torch
from torch import Tensor


def _least_squares(
    _: Any, a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Any:
    """Each driver gives the results that it gives in eager, and the others are empty."""
    driver, dtype, (rows, columns) = (driver or "gelsy").lower(), a.dtype, a.shape[-2:]
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    targets = b.unsqueeze(-1) if is_vector else b
    batch = torch.broadcast_shapes(a.shape[:-2], targets.shape[:-2])
    precision, wide = torch.finfo(dtype).eps, torch.promote_types(dtype, torch.float64)
    a, targets = a.to(wide), targets.to(wide)
    cutoff = precision * torch.sym_max(rows, columns) if rcond is None else precision if rcond < 0 else rcond
    relative = torch.full((), 0 if driver == "gels" else cutoff, dtype=torch.float64)
    solution = torch.linalg.pinv(a, rtol=relative) @ targets
    values = torch.linalg.svdvals(a).expand(*batch, -1)
    rank = (values > relative * values[..., :1]).sum(-1)
    empty = values.new_zeros(0)
    residuals = (a @ solution - targets).square().sum(-2) if driver != "gelsy" and rows > columns else empty
    if driver == "gels":
        torch.ops.aten._assert_async.msg((values > 0).all(), "lstsq: the matrix does not have full rank")
    elif residuals is not empty:
        residuals = residuals[(rank == columns).all().expand(residuals.shape[0])]
    return torch.return_types.linalg_lstsq(  # type: ignore[attr-defined]
        (
            (solution.squeeze(-1) if is_vector else solution).to(dtype),
            residuals.to(dtype),
            rank.new_zeros(0) if driver == "gels" else rank,
            (values if driver in ("gelsd", "gelss") else empty).to(dtype),
        )
    )


LEAST_SQUARES = dict.fromkeys((torch.linalg.lstsq, torch.ops.aten.linalg_lstsq), _least_squares)
