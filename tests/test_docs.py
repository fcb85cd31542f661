"""The manual: its Python blocks run, its links lead somewhere, and it names the whole API."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import matmill as mm

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = {page: page.read_text("utf-8") for page in (README, *ROOT.glob("docs/*.md"))}


def blocks_in(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def run_program(program, folder):
    if "import wgpu" in program and not pytest.importorskip("wgpu").gpu.enumerate_adapters_sync():
        pytest.skip("no WebGPU adapter")
    if re.search("import .*torch", program):
        pytest.importorskip("torch")
    if "onnx" in program:
        pytest.importorskip("onnx")
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)


@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES if blocks_in(x) and x != README), ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path):
    run_program("".join(blocks_in(page)), tmp_path)


@pytest.mark.parametrize("number", range(len(blocks_in(README))))
def test_each_block_of_the_readme_runs_alone(number, tmp_path):
    run_program(blocks_in(README)[number], tmp_path)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", PAGES[page]):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("name", mm.__all__)
def test_the_api_page_names_everything(name):
    assert re.search(rf"`{name}[(`]", PAGES[ROOT / "docs" / "api.md"])


def test_the_table_of_onnx_operators_is_current():
    pytest.importorskip("onnx")
    table = runpy.run_path(str(ROOT / "tools" / "list_onnx_operators.py"))["table"]()
    assert table in PAGES[ROOT / "docs" / "onnx.md"], "run tools/list_onnx_operators.py"
