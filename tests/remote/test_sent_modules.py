"""The modules that are sent to a device need nothing of narrowgauge but each other."""

import ast

from narrowgauge.execution.remote.sending import sources


def imports_that_run(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.startswith("narrowgauge"):
        yield from ((node.module, alias.name) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports_that_run(child)


def test_a_sent_module_imports_only_sent_modules():
    sent = sources()
    lacking = [
        (importer, module, name)
        for importer, source in sent.items()
        for module, name in imports_that_run(ast.parse(source))
        if f"{module}.{name}" not in sent and name not in sent.get(module, "")
    ]
    assert len(sent) > 30
    assert lacking == []
