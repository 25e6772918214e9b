"""What a run's report says of the operations that PyTorch ran."""

from torchkiln._fallback.instance import EAGER_KIND
from torchkiln._fallback.partition import eager_operations
from torchkiln._schemas.report import FallbackOperation, Profile
from torchkiln.frontend.lowering.pipeline import Lowered
from torchkiln.frontend.program.program import origin_of


def fallback_report(lowered: Lowered, profile: Profile | None) -> list[FallbackOperation]:
    timed = {each.name: each for each in (profile.kernels if profile else ()) if each.kind == EAGER_KIND}
    return [
        FallbackOperation(
            node=operation.node.name,
            op=origin.op,
            module=origin.module,
            source=origin.source,
            reason=operation.why,
            ms=time.ms if time else None,
            share_of_time=time.share_of_time if time else None,
        )
        for operation in eager_operations(lowered)
        for origin, time in [(origin_of(operation.node), timed.get(operation.node.name))]
    ]
