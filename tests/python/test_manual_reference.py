"""The signatures and options that the manual lists are those of the package and the headers."""

import ast
import inspect
import re

import pytest

import ioattn
from manual import PAGES, ROOT, prose

DOCS = ROOT / "docs"
HEADERS = re.sub(r"//.*", "", "".join(p.read_text() for p in ROOT.glob("include/ioattn/*.h")))
ABOUT_CPP = "c.md", "cpp.md", "architecture.md"
SCOPES = ioattn, ioattn.distributed, ioattn.BlockMask


def quoted_in_first_column(text):
    cells = re.findall(r"^\| ([^|]+) \|", text, re.M)
    return [code for cell in cells for code in re.findall(r"`([^`]+)`", cell)]


def signatures(page):
    return [code for code in quoted_in_first_column(prose(page)) if re.match(r"\w+\(.*\)$", code)]


def table(page, heading):
    """The first one under that heading."""
    section = prose(DOCS / page).partition(f"# {heading}\n")[2]
    return re.search(r"(^\|.*\n)+", section, re.M)[0]


@pytest.mark.parametrize(
    "listed", [code for page in PAGES if page.name not in ABOUT_CPP for code in signatures(page)]
)
def test_python_signature(listed):
    """It may leave out keywords."""
    name = listed.partition("(")[0]
    scope = next((scope for scope in SCOPES if hasattr(scope, name)), ioattn)
    real = dict(inspect.signature(getattr(scope, name)).parameters)
    real.pop("self", None)
    shown = inspect.signature(eval(f"lambda {listed[len(name) + 1 : -1]}: None")).parameters
    for each in shown.values():
        if each.kind is not each.VAR_KEYWORD:
            assert (each.kind, each.default) == (real[each.name].kind, real[each.name].default)

    def positional(parameters):
        return [each.name for each in parameters.values() if each.kind < each.KEYWORD_ONLY]

    assert positional(shown) == positional(real)


@pytest.mark.parametrize("listed", signatures(DOCS / "cpp.md") + signatures(DOCS / "c.md"))
def test_cpp_signature(listed):
    name, _, shown = listed[:-1].partition("(")
    declared = [
        ", ".join(re.findall(r"(\w+)(?: = [^,]+)?(?:,|$)", parameters))
        for parameters in re.findall(rf"\b{name}\((?:void(?=\)))?([^;]*)\)(?: const)?;", HEADERS)
    ]
    assert shown in declared


def test_python_options_and_their_defaults():
    real = inspect.signature(ioattn.attention).parameters
    shown = dict(re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", table("python.md", "Options"), re.M))
    shown["scale"] = "None"  # The page gives what that stands for.
    assert {name: ast.literal_eval(default) for name, default in shown.items()} == {
        name: each.default for name, each in real.items() if each.kind is each.KEYWORD_ONLY
    }


@pytest.mark.parametrize(
    ("function", "page", "heading", "elsewhere"),
    [
        (
            ioattn.attention_with_cache,
            "serving.md",
            "Arguments",
            inspect.signature(ioattn.attention).parameters.keys() - {"q"},
        ),
        (ioattn.warmup, "install.md", "Warm-up", {"config"}),
        (ioattn.scaled_dot_product_attention, "sdpa.md", "The function", set()),
    ],
    ids=["attention_with_cache", "warmup", "sdpa"],
)
def test_python_arguments(function, page, heading, elsewhere):
    real = inspect.signature(function).parameters.keys() - elsewhere
    assert set(quoted_in_first_column(table(page, heading))) == real


def test_cpp_options():
    """Each field is one of Python's options, or the C++ page names it under its own heading."""
    body = re.search(r"struct Options \{(.*?)\n\};", HEADERS, re.S)[1]
    fields = set(re.findall(r"(\w+) = .*;", body))
    section = prose(DOCS / "cpp.md").partition("# Options\n")[2].partition("\n#")[0]
    named = set(re.findall(r"`([a-z_]+)`", section))
    assert named <= fields
    assert fields <= named | set(quoted_in_first_column(table("python.md", "Options")))


@pytest.mark.parametrize(
    ("cpp", "c"),
    [
        ("Options", "options"),
        ("ForwardTensors", "forward_tensors"),
        ("BackwardTensors", "backward_tensors"),
        ("Tangents", "tangents"),
        ("TangentTensors", "tangent_tensors"),
        ("CacheTensors", "cache_tensors"),
        ("Rotary", "rotary"),
        ("MergeTensors", "merge_tensors"),
        ("MergeBackwardTensors", "merge_backward_tensors"),
        ("ClassifyTensors", "classify_tensors"),
    ],
)
def test_c_has_every_field_of_cpp(cpp, c):
    def fields(struct):
        body = re.search(rf"struct {struct} \{{(.*?)\n\}}", HEADERS, re.S)[1]
        return set(re.findall(r"(\w+)(?: = .*)?;", body))

    in_c = {re.sub("_(left|right)$", "", name) for name in fields(f"ioattn_{c}")}
    assert fields(cpp)
    assert fields(cpp) - in_c == set()
