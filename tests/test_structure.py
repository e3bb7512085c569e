"""Rules for the source that no linter knows."""

import ast
import re

import pytest

from lightning_fastpath.core.reasons import Code
from tests.training import ROOT

PACKAGE = ROOT / "lightning_fastpath"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
LIGHTNINGS = ("integrations/lightning/internals.py", "integrations/entry_point.py")  # they hold Lightning's
PYTHONS = {"_getframe", "_make", "_replace", "_exit", "_io", "_socket"}


def private_names(source):
    """Those of other objects and modules that the file does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and hasattr(node.target, "id")}
    used, fragments = set(), {id(each) for node in nodes if isinstance(node, ast.JoinedStr) for each in node.values}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            (defined if ast.unparse(node.value) in ("self", "cls") else used).add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            used.update(
                *(name.split(".") for name in [getattr(node, "module", "") or "", *(a.name for a in node.names)])
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in fragments:
            used.update(node.value.split(".") if re.fullmatch(r"[\w.]+", node.value) else ())
    return {name for name in used - defined - PYTHONS - {"_compat"} if re.fullmatch(r"_[a-zA-Z]\w*[^_]|_[A-Z]", name)}


def unlogged_handlers(source):
    """The lines where any Exception is caught, and is neither raised again nor logged."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ExceptHandler) and ast.unparse(node.type) in ("Exception", "BaseException"):
            last, body = node.body[-1], ast.unparse(node)
            is_handled = isinstance(last, ast.Raise) or re.search(r"log_swallowed\(|\.caught\(|_explain\(", body)
            lines += [] if is_handled else [node.lineno]
        elif isinstance(node, ast.Call) and re.match(r"suppress\(.*\b(Exception|RuntimeError)", ast.unparse(node)):
            lines.append(node.lineno)
    return lines


def test_private_names_stay_in_the_compatibility_layer_and_objects_do_not_reach_into_each_other():
    found = {name: private_names(source) for name, source in SOURCES.items() if not name.startswith("_compat/")}
    assert not {name: names for name, names in found.items() if names and name not in LIGHTNINGS}


@pytest.mark.parametrize("line", ["torch._C.x", "from torch.utils._pytree import x", "vars(m)['_buffers']", "a.b._c_d"])
def test_a_private_name_would_be_found(line):
    assert private_names(line)


def test_each_name_of_the_compatibility_layer_has_a_contract_test():
    contracts = (ROOT / "tests/compat/test_contracts.py").read_text()
    names = []
    for path in sorted(PACKAGE.glob("_compat/[a-z]*.py")):
        for node in ast.parse(path.read_text()).body:
            targets = [each for target in getattr(node, "targets", ()) for each in ast.walk(target)]
            defined = [getattr(node, "name", "_"), *(each.id for each in targets if isinstance(each, ast.Name))]
            defined += ast.literal_eval(node.value) if "__all__" in defined else []
            names += [f"{path.stem}.{name}" for name in defined if not name.startswith("_") and name != "Slot"]
    assert len(names) > 70 and not [name for name in names if not re.search(rf"\b{name}\b", contracts)]


def test_no_exception_is_swallowed_without_a_log():
    assert unlogged_handlers("try: x()\nexcept Exception: pass\nwith suppress(RuntimeError): x()") == [2, 3]
    assert not {name: lines for name, source in SOURCES.items() if (lines := unlogged_handlers(source))}


def test_each_reason_is_used_with_as_many_details_as_its_sentence_has_gaps():
    used = set()
    for node in (node for source in SOURCES.values() for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Call) and (found := re.fullmatch(r"Code\.(\w+)(\.caught)?", ast.unparse(node.func))):
            used.add(code := Code[found[1]])
            if not any(isinstance(each, ast.Starred) for each in node.args):
                gaps = code.value.count("{") - len(numbered := re.findall(r"{\d", code.value)) + len(set(numbered))
                assert gaps == (1 if found[2] else len(node.args)), code
    assert used == set(Code)
