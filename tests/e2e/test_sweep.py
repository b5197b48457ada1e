from harness import PYTHON, oomless, reporting, write_script

SOURCE = """
import sys, torch

length, seed = map(int, sys.argv[1:])
tokens = torch.randn(64, length, 16, device="cuda", requires_grad=True)
(tokens @ tokens.transpose(1, 2)).softmax(-1).sum().backward()
"""


def test_a_quadratic_setting_is_ranked_over_a_flat_one(tmp_path):
    script = write_script(tmp_path, SOURCE)
    flags = ["--gpu", "3090", "--vary", "seed=1,2,oops", "--vary", "length=2048,4096,8192", "--html", "sweep.html"]
    outcome = reporting(tmp_path, "sweep", *flags, "--", PYTHON, script, "{length}", "{seed}")
    assert outcome.status == 0, outcome
    length, seed = outcome.report["settings"]
    assert (length["name"], length["growth"], length["largest_fitting"]) == ("length", "quadratic", "4096")
    assert [point["fits"] for point in length["points"]] == [True, True, False, False]
    assert "rtx3090" in length["points"][1]["cards"] and "rtx3090" not in length["points"][2]["cards"]
    assert seed["growth"] == "flat"
    assert "ValueError" in seed["points"][2]["failure"]
    assert "What matters: length." in (tmp_path / "sweep.html").read_text()


def test_a_setting_that_the_command_lacks_is_refused():
    outcome = oomless("sweep", "--vary", "batch=1,2", "--", PYTHON, "train.py")
    assert outcome.status == 2
    assert "no {batch}" in outcome.stderr
