"""Every program in examples/ on an accelerator."""

import pytest
from devices import DEVICE, brief_tools  # noqa: F401
from example_runs import EXAMPLES, commands, write_inputs
from harness import assert_identical, python, rewound

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_resumes_bit_for_bit_passes_its_checks_and_is_profiled(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES[name].parent)
    write_inputs([name], tmp_path)

    def run(out, *flags):
        python(*list(commands([name], out, "--steps", 6, "--val-rows", 40 if name != "t5" else 4, *flags))[:-1])
        return capsys.readouterr().out

    assert f"device {DEVICE.type}" in run("whole", "--deterministic")
    rewound(tmp_path / "whole" / name, tmp_path / "resumed" / name, 3)
    assert "resumed from step 3" in run("resumed", "--deterministic")
    assert_identical(tmp_path / "resumed" / name, tmp_path / "whole" / name)
    assert "ok    checkpoint round trip" in run("checked", "--check")
    assert "verdict: " in run("profiled", "--profile")
