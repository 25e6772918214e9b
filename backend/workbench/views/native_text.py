"""Prints the LLVM IR that was compiled, and disassembles the code that ran."""

import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import iced_x86
from elftools.elf.elffile import ELFFile
from torch_mlir import ir
from torch_mlir.dialects import llvm

from torchkiln.backend import mlir
from torchkiln.backend.runtime.frame import RUN
from torchkiln.backend.runtime.manifest import KernelInfo
from torchkiln.backend.workbench.views.documents import Document, Fragment

_CONSTANT_CHARS = 300


def llvm_ir(module: ir.Module, kernels: Sequence[KernelInfo]) -> Document:
    lines = [
        f"{line[:_CONSTANT_CHARS]} ... ; elided" if line[:1] == "@" and len(line) > _CONSTANT_CHARS else line
        for line in llvm.translate_module_to_llvmir(module.operation).splitlines()
    ]
    functions = []
    remaining = iter(lines)
    for header in filter(lambda line: line.startswith("define "), remaining):
        body = [header, *itertools.takewhile("}".__ne__, remaining), "}"]
        functions.append(Fragment(header.partition("@")[2].partition("(")[0], (), "\n".join(body)))
    return Document("\n".join(lines) + "\n", _attributed(functions, module, kernels))


def assembly(object_code: bytes, module: ir.Module, kernels: Sequence[KernelInfo]) -> Document:
    functions = _attributed(list(_functions(ELFFile(io.BytesIO(object_code)))), module, kernels)
    return Document("\n\n".join(function.text for function in functions) + "\n", functions)


def _attributed(
    functions: list[Fragment], module: ir.Module, kernels: Sequence[KernelInfo]
) -> tuple[Fragment, ...]:
    """Gives each function its graph nodes. Those of an inlined kernel go to its caller."""
    own = {name: mlir.node_names(function.location) for name, function in mlir.functions(module).items()}
    names = {each.function for each in functions}
    placed = {node for name in names for node in own.get(name, ())}
    inlined = tuple(
        node for kernel in kernels if kernel.name not in names for node in kernel.nodes if node not in placed
    )

    def nodes(name: str) -> tuple[str, ...]:
        is_caller = name.startswith(RUN) or not name.startswith(("torchkiln_", "__"))
        return own.get(name) or (inlined if is_caller else ())

    return tuple(
        replace(each, nodes=nodes(each.function), kernel_nodes=own.get(each.function) or None)
        for each in functions
    )


def _functions(elf: Any) -> Iterator[Fragment]:
    symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
    relocated = {
        (section["sh_info"], entry["r_offset"]): symbols[entry["r_info_sym"]].name or "local"
        for section in elf.iter_sections("SHT_RELA")
        for entry in section.iter_relocations()
    }
    formatter = iced_x86.Formatter(iced_x86.FormatterSyntax.INTEL)
    formatter.space_after_operand_separator, formatter.branch_leading_zeros = True, False
    formatter.hex_prefix, formatter.hex_suffix, formatter.uppercase_hex = "0x", "", False
    sections: dict[int, bytes] = {}
    for symbol in sorted(symbols, key=lambda symbol: symbol["st_value"]):
        is_engines_wrapper = symbol.name.startswith("_mlir_") and not symbol.name.startswith("_mlir_ciface")
        if symbol["st_info"]["type"] != "STT_FUNC" or not symbol["st_size"] or is_engines_wrapper:
            continue
        number, start = symbol["st_shndx"], symbol["st_value"]
        if number not in sections:
            sections[number] = elf.get_section(number).data()
        lines = [f"{symbol.name}:"]
        for step in iced_x86.Decoder(64, sections[number][start : start + symbol["st_size"]], ip=start):
            targets = filter(None, (relocated.get((number, at)) for at in range(step.ip, step.next_ip)))
            lines.append(f"  {step.ip:6x}  {formatter.format(step)}" + "".join(f"  ; {t}" for t in targets))
        yield Fragment(symbol.name, (), "\n".join(lines))
