"""`torchkiln diagnose`."""

import argparse
import sys

from torchkiln._cli.arguments import open_request, options_from, require_files
from torchkiln._cli.terminal import say, show_table, stages
from torchkiln._diagnosis.report import Diagnosis, Error, NodeReport
from torchkiln._system.cache_dir import default_cache_dir
from torchkiln._system.files import writing

SHOWN_NODES = 10


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    require_files(arguments)
    with stages() as begin:
        job = open_request(arguments, options, begin)
        from torchkiln._diagnosis.engine import diagnose_job

        diagnosis = diagnose_job(job, options, cache_dir=default_cache_dir(), on_stage=begin)
    if arguments.json:
        print(diagnosis.model_dump_json())
    else:
        _show(diagnosis, arguments.all)
    if arguments.subgraph and diagnosis.has_subgraph:
        with writing(arguments.subgraph):
            diagnosis.save_subgraph(arguments.subgraph)
    elif arguments.subgraph:
        print("There is no failing subgraph to save.", file=sys.stderr)
    return int(diagnosis.first_divergence is not None)


def _show(diagnosis: Diagnosis, everything: bool) -> None:
    first = diagnosis.first_divergence
    shown = diagnosis.nodes if everything else _relevant_nodes(diagnosis)
    rows = [
        [
            ("> " if first and node.node == first.node else "  ") + node.node,
            node.op,
            node.module,
            _relative(node.accumulated),
            _relative(node.local),
            node.nearer_float64 or "-",
        ]
        for node in shown
    ]
    show_table(["  Node", "Operation", "Module", ">Error so far", ">Error added", "Nearer float64"], rows)
    say(f"{len(shown)} of {len(diagnosis.nodes)} operations. Errors are relative; ! is beyond the tolerance.")
    for note in diagnosis.notes:
        say(f"Note: {note}")
    say(f"\n{diagnosis.summary}", "bold red" if first else "bold green")


def _relevant_nodes(diagnosis: Diagnosis) -> list[NodeReport]:
    """The nodes around the first divergence, or else those that add the most error."""
    nodes, first = diagnosis.nodes, diagnosis.first_divergence
    for index, node in enumerate(nodes):
        if first and node.node == first.node:
            return nodes[max(0, index - SHOWN_NODES // 2) :][:SHOWN_NODES]
    worst = sorted(nodes, key=lambda node: -node.local.max_rel_error if node.local else 0)[:SHOWN_NODES]
    return [node for node in nodes if node in worst]


def _relative(error: Error | None) -> str:
    return f"{'! ' * error.diverges}{error.max_rel_error:.1e}" if error else "-"
