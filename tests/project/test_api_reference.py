"""The page of the public API is generated, and every public name is documented."""

from dataclasses import dataclass

from api_reference import api_reference, docstring, public_modules, public_names
from support import ROOT


def test_page_is_current():
    page = api_reference()
    assert "| `append_backward(loss, parameter_list=None, no_grad_set=None)` | Add " in page
    assert (ROOT / "docs/api.md").read_text() == page, "run: python scripts/api_reference.py > docs/api.md"


def test_every_public_name_has_a_docstring():
    names = [(module.__name__, *pair) for module in public_modules() for pair in public_names(module).items()]
    assert {"pirkit.pir.optimizer", "pirkit.distributed.stream", "pirkit.tools"} < {module for module, *_ in names}
    assert [f"{module}.{name}" for module, name, item in names if not docstring(name, item)] == []


def test_an_inherited_or_made_up_docstring_does_not_count():
    @dataclass
    class Bare(ValueError):
        size: int

    assert Bare.__doc__ and not docstring("Bare", Bare) and not docstring("number", 1.5)
