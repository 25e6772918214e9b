"""Every subcommand's flags."""

import argparse
from pathlib import Path

from torchkiln._bench.catalogue import PRECISIONS
from torchkiln._system.installation import release_name


def make_parser(command: str) -> argparse.ArgumentParser:
    """The parser of every subcommand. The workbench is imported only if `command` is `lower`."""
    parser = argparse.ArgumentParser(
        prog="torchkiln", description="Compile PyTorch models to fast CPU code, and check them against eager."
    )
    parser.add_argument("--version", action="version", version=release_name())
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_run(
        commands.add_parser(
            "run",
            help="compile a model, check it against eager and time both",
            epilog="Exit status: 0 parity passes, 1 it fails, 2 an error, 3 inconclusive.",
        )
    )
    _add_build(
        commands.add_parser(
            "build",
            help="write an artifact, or a C library, once parity passes",
            epilog="Exit status: 0 it is written, 1 parity fails, 2 an error, 3 inconclusive.",
        )
    )
    _add_diagnose(
        commands.add_parser(
            "diagnose",
            help="find the first operation that differs from eager",
            epilog="Exit status: 0 none does, 1 one does, 2 an error.",
        )
    )
    _add_check(
        commands.add_parser(
            "check",
            help="list each operation's route and everything unsupported, without compiling",
            epilog="Exit status: 0 every operation compiles, 1 some do not, 2 an error.",
        )
    )
    _add_export(commands.add_parser("export", help="write a Hugging Face model as a .pt2, for the service"))
    lower = commands.add_parser("lower", help="see every pass, with your own IR or pipeline")
    if command == "lower":
        from torchkiln._cli.lower import add_arguments

        add_arguments(lower)
    _add_bench(commands.add_parser("bench", help="benchmark beside eager and the installed peers"))
    commands.add_parser("serve", help="start the HTTP service and its dashboard")
    commands.add_parser("node", help="make this machine a node of a Ray cluster, for `serve --ray-address`")
    commands.add_parser("verify", help="check every stored file against its hash")
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=Path,
        metavar="MODEL",
        help="a saved export, TorchScript or FX model, or a Hugging Face folder or id",
    )
    add("--inputs", type=Path, metavar="FILE", help=".npz, .npy, safetensors, JSON or torch.save")
    add("--json", action="store_true", help="print the result as JSON")
    add("--options", metavar="JSON", help="any of a run's options, such as input_specs; flags override it")


def _add_job(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    add = parser.add_argument
    add("--threads", type=int, metavar="N", help="for both sides (default: all cores)")
    add("--fallback", action="store_const", const=True, help="run what cannot be compiled in PyTorch")
    add("--pipeline", help="tuned (default), reference, or your own MLIR passes")
    add("--target", action="append", help="avx512, avx2, portable, or several (default: this machine's best)")
    add("--rtol", type=float, help="with --atol, alone decides the verdict")
    add("--atol", type=float)
    add("--trials", metavar="KINDS", help="more inputs: all, or some of seeds,scaled,zeros,extreme")
    add(
        "--dataset",
        type=Path,
        metavar="PATH",
        help="more calls: a stacked inputs file, or a zip or folder of inputs files; "
        "for a Hugging Face model also a text file or a folder of images",
    )
    add("--seed", type=int, help="for input_specs and trials")


def _add_precision(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--precision", help="exact (default), bfloat16, int8, int8-weights, int4-weights or auto")
    add("--max-error", type=float, metavar="E", help="bounds the mean relative error, such as 0.01 for 1%%")
    add("--plan", type=Path, metavar="FILE", help="repeat the build that saved this, with no dataset")
    add("--save-plan", type=Path, metavar="FILE", help="save each layer's precision and calibration as JSON")


def _add_check(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    add = parser.add_argument
    add("--server", metavar="URL", help="check on this service; its key is read from TORCHKILN_API_KEY")
    add("--all", action="store_true", help="list every operation with its source, not a count of each kind")


def _add_run(parser: argparse.ArgumentParser) -> None:
    _add_job(parser)
    _add_precision(parser)
    add = parser.add_argument
    add("--server", metavar="URL", help="run on this service; its key is read from TORCHKILN_API_KEY")
    add("--name", help="what the run is called on the server")
    add(
        "--timing-budget",
        dest="timing_budget_s",
        type=float,
        metavar="SECONDS",
        help="default 0.5; 0 skips it",
    )
    add("--profile", action="store_true", help="also list the kernels, slowest first")
    add("--outputs", type=Path, metavar="FILE", help="save the compiled outputs as .npz or .safetensors")
    add("--worst-samples", type=Path, metavar="DIR", help="save the dataset's worst samples as inputs files")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--artifact", type=Path, metavar="FILE", help="save the code and weights, for torchkiln.load")
    either("--check-artifact", type=Path, metavar="FILE", help="judge and time this artifact, not new code")


def _add_build(parser: argparse.ArgumentParser) -> None:
    _add_job(parser)
    _add_precision(parser)
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("-o", "--output", type=Path, metavar="FILE", help="the artifact, for torchkiln.load")
    either("--c", type=Path, metavar="DIR", help="a folder with all that a C program needs")
    parser.add_argument(
        "--allow-inconclusive",
        action="store_true",
        help="write it unless parity fails, as for a random model",
    )


def _add_diagnose(parser: argparse.ArgumentParser) -> None:
    _add_job(parser)
    add = parser.add_argument
    add("--all", action="store_true", help="list every operation, not only those that matter")
    add("--subgraph", type=Path, metavar="FILE", help="save the smallest failing subgraph as a .pt2")


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a Hugging Face folder or id")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the archive to write")
    add("--inputs", type=Path, metavar="FILE", help="the example to save in it (default: a random one)")
    add("--options", metavar="JSON", help="dynamic_shapes or input_specs, as for a run")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="names from --list (default: the standard eight)")
    add("--list", action="store_true", help="list the models")
    add(
        "--peers",
        metavar="NAMES",
        help="none, or some of onnxruntime,openvino,inductor (default: all installed)",
    )
    add("--precision", choices=PRECISIONS, default="exact", help="for every side that has it, but not eager")
    add("--threads", metavar="COUNTS", help="such as 1,8 (default: all cores)")
    add("--seconds", type=float, default=2.0, help="timed for each side and model (default: 2)")
    add("--profile", action="store_true", help="also list each model's kernels, slowest first")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for the JSON and the plot")
