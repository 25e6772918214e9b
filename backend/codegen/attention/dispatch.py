"""Chooses the form of the attention kernel by the number of queries."""

from torchkiln.backend.codegen.attention.few_queries import FewQueries
from torchkiln.backend.codegen.attention.many_queries import ManyQueries
from torchkiln.backend.codegen.evaluator import Evaluator
from torchkiln.backend.codegen.tasks import ThreadShare
from torchkiln.backend.loop_ir.program import Nest


def write_attention(evaluator: Evaluator, nest: Nest, team: ThreadShare | None) -> None:
    few, many, writer = FewQueries(evaluator, nest), ManyQueries(evaluator, nest), evaluator.writer
    queries, fewest = few.query.extent, few.tiling.fewest_queries
    if queries.static is not None:
        (few if queries.static < fewest else many).write(team)
        return
    for predicate, form in (("slt", few), ("sge", many)):
        with writer.when(writer.compare(predicate, evaluator.index(queries), writer.constant(fewest))):
            form.write(team)
