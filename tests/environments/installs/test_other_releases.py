"""The fork, and `make rebase`, on real releases that we do not support."""

import json
import re
import sys

import pytest

from tools import catalog, environment, rebase, support

MAJOR, OLDEST = support.supported()[0]

FIND_CHANGES = """
import json, os, sys, warnings
import accelerate, accelerate.commands.env, accelerate.commands.launch

modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "accelerate"]
classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
ours = {
    f"{owner.__name__}.{name}"
    for owner in modules + classes
    for name, value in vars(owner).items()
    if isinstance(value, (type, type(os.fsencode)))
    and "accelerate_kt" in value.__module__ + getattr(getattr(value, "__code__", None), "co_filename", "")
}
with warnings.catch_warnings(record=True, action="always") as caught:
    accelerate.Accelerator(), accelerate.Accelerator()
print(json.dumps([sorted(ours), "accelerate_kt" in sys.modules, sum("not support" in str(w.message) for w in caught)]))
os.environ["ACCELERATE_USE_KT"] = "1"
accelerate.Accelerator()
"""


# accelerate_kt itself does not import on the second.
@pytest.mark.parametrize("tag", [f"{MAJOR}.{OLDEST - 1}.0", "0.21.0"])
def test_nothing_is_half_patched(tmp_path, tag):
    result = environment.fork(tmp_path, tag).run("-c", FIND_CHANGES)
    assert result.stdout, result.stderr
    assert json.loads(result.stdout) == [["Accelerator.__init__"], False, 1]
    assert f"RuntimeError: accelerate-kt does not support Accelerate {tag}" in result.stderr


def test_rebase_reports_real_changes_and_stops_at_a_missing_target(monkeypatch, capsys):
    files = [*support.stating("1.13.0", support.supported()), catalog.PAGE, catalog.RECORD]
    before = [file.read_bytes() for file in files]
    monkeypatch.setattr(sys, "argv", ["rebase", "v1.12.0"])
    assert rebase.main() == 1
    report = capsys.readouterr().out
    for line in (
        r"  MISSING +accelerate\.utils\.operations\._neuron_gather_object",
        r"  SOURCE CHANGED +accelerate\.state\.PartialState\.__init__",
        r"  SIGNATURE CHANGED +accelerate\.utils\.fsdp_utils\.save_fsdp_model",
        r"  unchanged +accelerate\.utils\.operations\._gpu_broadcast",
        r"  -def save_fsdp_model\(.*",
    ):
        assert re.search(f"(?m)^{line}$", report), report
    assert [file.read_bytes() for file in files] == before
