"""Turns a function of a test into a script, so that ranks need not import pytest to run it."""

import ast
import inspect
import textwrap


def script(main):
    """Calls `main(rank)`, after defining or importing what it mentions."""
    parts = {}
    define(main, parts)
    return "\n".join(
        [
            "import os, signal",
            # A shell ignores SIGINT in background jobs, and Python would inherit that.
            "signal.signal(signal.SIGINT, signal.default_int_handler)",
            *parts.values(),
            'if __name__ == "__main__":',
            f'    {main.__name__}(int(os.environ["RANK"]))\n',
        ]
    )


def define(function, parts):
    function = inspect.unwrap(function)
    source = parts[function.__name__] = textwrap.dedent(inspect.getsource(function))
    scope = function.__globals__ | inspect.getclosurevars(function).nonlocals
    names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    for name in sorted(names & scope.keys() - parts.keys()):
        value = scope[name]
        if inspect.ismodule(value):
            parts[name] = f"import {value.__name__} as {name}"
        elif inspect.isfunction(value) and value.__module__ == function.__module__:
            define(value, parts)
        elif callable(value):
            parts[name] = f"from {value.__module__} import {value.__name__} as {name}"
        else:
            parts[name] = f"{name} = {value!r}"
    # A decorator must be imported before the function that it wraps.
    parts[function.__name__] = parts.pop(function.__name__)
