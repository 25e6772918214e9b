"""Rules about the source that no linter checks."""

import ast
import collections
import re
from pathlib import Path

from docs import list_errors
from torchkiln._errors import Code

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for package in ("backend", "frontend", "service", "torchkiln")
    for path in (ROOT / package).rglob("*.py")
}
NODES = [(path, node) for path, tree in SOURCES.items() for node in ast.walk(tree)]


def nodes_of(*kinds):
    return [(path, node) for path, node in NODES if isinstance(node, kinds)]


def test_pytorch_s_private_api_is_used_in_one_package():
    names = [(path, ast.unparse(node)) for path, node in nodes_of(ast.Attribute) if node.attr.startswith("_")]
    names += [(path, alias.name) for path, node in nodes_of(ast.Import) for alias in node.names]
    names += [(path, f"{n.module}.{alias.name}") for path, n in nodes_of(ast.ImportFrom) for alias in n.names]
    private = re.compile(r"torch\.(?!ops\.)(\w+\.)*(_[a-zA-Z]|experimental)|.*\._(schema|opname|c|version)$")
    found = {(path, name) for path, name in names if private.match(name) and not name.startswith("self.")}
    assert {path for path, _ in found if path.startswith("torchkiln/_torch/")}
    assert [each for each in found if not each[0].startswith("torchkiln/_torch/")] == []


def test_a_class_name_means_one_thing():
    places = collections.defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(path)
    # The client keeps fields that it does not know, so it has its own copy of these replies.
    replies = {"RunPage", "RunRow"}
    assert {name: paths for name, paths in places.items() if len(paths) > 1 and name not in replies} == {}


def test_every_error_code_comes_from_the_table_and_is_used():
    free = [
        (path, n.value.value)
        for path, n in nodes_of(ast.keyword)
        if n.arg == "code" and isinstance(n.value, ast.Constant)
    ]
    used = {node.attr for _, node in nodes_of(ast.Attribute) if getattr(node.value, "id", "") == "Code"}
    assert free == []
    assert used == set(Code.__members__)


def test_the_page_of_errors_is_up_to_date():
    assert list_errors.PAGE.read_text() == list_errors.page(), "run `make docs`"


def test_the_docs_link_to_what_exists():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []
