"""`optimize` and `compare` as a user runs them, on the demo that speaks."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import soundfile
import torch
from user_commands import refused, run

from cosyexport.artifacts.contents import Contents
from cosyexport.artifacts.utterances import RECORDING, TRANSCRIPT
from cosyexport.bundle.evidence import REPORT
from cosyexport.bundle.hub.card import Credit, render_card
from cosyexport.checkpoint.weights import read_network
from cosyexport.commands import export, optimize, verify
from cosyexport.optimization import distillation, material, rounds, search, trials
from cosyexport.optimization.distillation import Trainer

pytestmark = pytest.mark.slow

UPDATES = 45
TEXTS = "Marmalade goes well with buttered toast.", "The walrus dozed on the ice.", "Who rang the bell at noon?"
BUDGET = 0.75


@pytest.fixture(scope="module", autouse=True)
def short_run():
    """Little material, one round, and a clock on which each update takes a second, so that every run is the same."""
    ticks = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "time", SimpleNamespace(monotonic=lambda: float(next(ticks))))
        patch.setattr(rounds, "ROUNDS", 1)
        patch.setattr(trials, "MOST_LOUDNESS_DB", 1.0)  # so few updates end near the usual limit
        patch.setattr(search, "GUIDED_STEPS", ())
        patch.setattr(search, "WORTH_TUNING", 0)
        patch.setitem(material.HELD_OUT_UTTERANCES, "cpu", 3)
        patch.setitem(distillation.MOST_FRAMES, "cpu", 250)
        for share in "VOICES_SHARE", "TALKING_SHARE":
            patch.setattr(material, share, 0)
        patch.setattr(material, "FEWEST_SENTENCES", 8)
        yield


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The options for two recordings and three texts."""
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "voices").mkdir()
    wave, rate = soundfile.read(RECORDING)
    for name, ratio in ("gwendolyn", 1.04), ("ptolemy", 0.96):
        soundfile.write(folder / "voices" / f"{name}.wav", wave, round(rate * ratio))
        (folder / "voices" / f"{name}.txt").write_text(TRANSCRIPT, encoding="utf-8")
    (folder / "texts.txt").write_text("\r\n\r\n".join(TEXTS), encoding="utf-8-sig")
    return "--voices", folder / "voices", "--texts", folder / "texts.txt", "--device", "cpu"


@pytest.fixture(scope="module")
def optimized(demo_bundle, inputs, tmp_path_factory):
    """A run that is interrupted, resumed with a budget that nothing meets, and then given one that its student does."""
    fast = tmp_path_factory.mktemp("optimized") / "fast"
    command = "optimize", demo_bundle, "-o", fast, *inputs, "--minutes", UPDATES / 60
    digest = Contents.open(demo_bundle).bundle.content_digest()
    updates = itertools.count(1)
    update = Trainer.update

    def interrupted_once(trainer, rate):
        if next(updates) == 11:
            raise KeyboardInterrupt
        return update(trainer, rate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", interrupted_once)
        run(*command, status=130)
        missed = run(*command, "--budget", 0.01, status=1)
        assert not fast.exists()
        kept = shutil.copytree(fast.with_name("fast.optimizing"), fast.with_name("kept"))
        done = run(*command, "--budget", BUDGET)
    Contents.open(demo_bundle).bundle.check()
    assert Contents.open(demo_bundle).bundle.content_digest() == digest
    return SimpleNamespace(path=fast, missed=missed, done=done, updates=next(updates) - 1, workspace=kept)


def test_a_run_resumes_and_a_missed_budget_is_no_success(optimized):
    assert UPDATES < optimized.updates < UPDATES + 5
    assert "Resuming after" in optimized.missed.stderr and "Raise --budget or --minutes" in optimized.missed.stderr
    assert "chosen" not in optimized.missed.stdout
    assert not optimized.path.with_name("fast.optimizing").exists()


def test_a_short_distillation_lowers_the_distance(optimized):
    def distance(name):
        line = next(line for line in optimized.done.stdout.splitlines() if line.startswith(name))
        return float(line.split("×")[1].split()[0])

    assert distance("2 steps, distilled") < 0.9 * distance("2 steps, no guidance")
    assert (optimized.path / "reports/optimize.html").read_text(encoding="utf-8").count("<circle") == 5


def test_the_result_is_a_verified_bundle_that_says_what_was_done(optimized):
    facts = json.loads(run("info", optimized.path, "--json").stdout)
    assert facts["verdict"] == "pass" and facts["optimized"]["passes"] == [20, 2]
    bundle = Contents.open(optimized.path).bundle
    flow = bundle.read_json("graphs/runtime.json")["flow"]
    assert (flow["guidance"], flow["time_grid"]) == (0, [0, 0.5, 1])
    card = render_card("org/name", bundle.manifest, bundle.read_json(REPORT), {}, Credit(None, None))
    for text in card, run("info", optimized.path).stdout:
        assert "2 steps, distilled" in text and f"{facts['optimized']['distance_db']:.2f} dB" in text


def test_nothing_of_the_users_enters_the_bundle(optimized, demo_bundle):
    for file in filter(lambda path: path.is_file(), optimized.path.rglob("*")):
        content = file.read_bytes()
        assert not any(word in content for word in (b"gwendolyn", b"ptolemy", b"Marmalade", b"walrus dozed")), file
    old, new = Contents.open(demo_bundle), Contents.open(optimized.path)
    assert new.bundle.under("frontend") == old.bundle.under("frontend")
    assert new.cases.utterances_sha256 == old.cases.utterances_sha256


def test_the_student_is_handed_to_the_original_with_its_settings(optimized, tmp_path):
    run("demo-model", tmp_path / "model", "--size", "speaking")
    advice = run("install", optimized.path, "--into", tmp_path / "model").stderr
    assert "`n_timesteps=2` and `inference_cfg_rate: 0`, with a `t_span` of [0.0, 0.5, 1.0]" in advice
    contents = Contents.open(optimized.path)
    installed = read_network(tmp_path / "model/flow.pt", "flow", contents.dims)
    assert all(torch.equal(installed[name], weight) for name, weight in contents.weights("flow").items())


def test_no_command_drops_or_compounds_an_optimisation_unasked(optimized, demo_bundle, fp32_bundle, inputs, tmp_path):
    assert "--replace" in refused("export", "demo", "-o", optimized.path)
    assert "--replace" in refused("optimize", fp32_bundle, "-o", optimized.path, *inputs)
    assert "optimised already" in refused("optimize", optimized.path, "-o", tmp_path / "again", *inputs)
    shutil.copytree(optimized.workspace, tmp_path / "fast.optimizing")
    assert "Delete it" in refused("optimize", demo_bundle, "-o", tmp_path / "fast", *inputs[:2])


def test_a_student_that_diverges_is_not_written(optimized, demo_bundle, inputs, tmp_path, monkeypatch):
    workspace = shutil.copytree(optimized.workspace, tmp_path / "fast.optimizing")
    (workspace / "progress.safetensors").unlink()
    monkeypatch.setattr(distillation, "RATE", 1e3)
    monkeypatch.setattr(search, "UNGUIDED_STEPS", ())
    failed = run("optimize", demo_bundle, "-o", tmp_path / "fast", *inputs, "--minutes", 2 / 60, status=1)
    assert "diverged" in failed.stdout and not (tmp_path / "fast").exists()


def test_a_lack_of_memory_is_explained_and_loses_nothing(optimized, demo_bundle, inputs, tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    workspace = shutil.copytree(optimized.workspace, tmp_path / "fast.optimizing")
    kept = {file: file.read_bytes() for file in workspace.iterdir()}
    monkeypatch.setattr(search, "Judge", fail)
    assert "--minutes 0" in refused("optimize", demo_bundle, "-o", tmp_path / "fast", *inputs, "--minutes", 1)
    assert kept == {file: file.read_bytes() for file in workspace.iterdir()}
    assert not (tmp_path / "fast").exists()


def test_without_training_fewer_steps_and_an_8_bit_talker_are_taken(
    optimized, demo_bundle, inputs, tmp_path, monkeypatch
):
    workspace = shutil.copytree(optimized.workspace, tmp_path / "fast.optimizing")
    (workspace / "progress.safetensors").unlink()
    monkeypatch.setattr(search, "UNGUIDED_STEPS", ())
    monkeypatch.setattr(search, "GUIDED_STEPS", (4, 5))
    monkeypatch.setattr(optimize, "gains_from_rounding", lambda *_: True)  # as on a GPU
    monkeypatch.setattr(export, "run_jobs", lambda jobs: None)  # tracing and checking the graphs would take a minute
    monkeypatch.setattr(verify, "settle_all", lambda *_, **__: {})
    table = run("optimize", demo_bundle, "-o", tmp_path / "fast", *inputs, "--minutes", 0, "--budget", 0.6, status=1)
    assert "5 steps" not in table.stdout
    old, new = Contents.open(demo_bundle), Contents.open(tmp_path / "fast")
    assert (new.dims.flow.passes, new.dims.talker.quantization, new.options.quantize) == (8, "int8", "int8")
    assert 0 < new.bundle.manifest.source.optimized.talker_kl < 0.01
    changed = [name for name, entry in new.bundle.under("weights").items() if old.bundle.files[name] != entry]
    assert sorted(changed) == ["weights/config.json", "weights/llm.safetensors"]


def test_compare_tells_a_bundle_from_its_two_step_form_and_not_from_itself(optimized, demo_bundle, tmp_path):
    rows = tmp_path / "rows.lst"
    rows.write_text("id|text\none|Tea is ready now.\ntwo|Shut the gate.\n", encoding="utf-8")
    options = "--list", rows, "--voice", RECORDING, "--voice-text", TRANSCRIPT, "--json", "--device", "cpu"
    same = json.loads(run("compare", demo_bundle, demo_bundle, *options, "--no-asr").stdout)
    asr = "--asr", "openai/whisper-tiny"
    (tmp_path / "<b>fast").symlink_to(optimized.path)
    other = json.loads(run("compare", demo_bundle, tmp_path / "<b>fast", *options, *asr, "-o", tmp_path).stdout)

    assert (same["passes"], other["passes"]) == ([20, 20], [20, 2])
    assert same["distance_db"] < 0.01 and abs(same["loudness_db"]) < 0.01 and same["take_distance_db"] > 1
    assert 0.5 < other["distance_db"] < other["take_distance_db"] == pytest.approx(same["take_distance_db"])
    assert same["talker_kl"] == other["talker_kl"] == 0
    low, high = other["intervals"]["distance_db"]
    assert low < other["distance_db"] < high
    assert same["error_percent"] is None and "gate" in other["rows"][1]["spoken"][0]["heard"].lower()
    page = (tmp_path / "compare.html").read_text(encoding="utf-8")
    assert page.count("<audio") == 4 and "<b>" not in page and "&lt;b&gt;fast" in page


def test_compare_refuses_what_it_cannot_compare(fp32_bundle, cosyvoice2_bundle, tmp_path):
    assert "different kinds" in refused("compare", fp32_bundle, cosyvoice2_bundle)
    (tmp_path / "rows.lst").write_text("one|Hi.|missing.wav|Hello.\n", encoding="utf-8")
    assert "line 1" in refused("compare", fp32_bundle, fp32_bundle, "--list", tmp_path / "rows.lst")


def test_bad_input_is_refused_before_any_work(fp32_bundle, inputs, tmp_path):
    def message(*options, output=tmp_path / "fast"):
        return refused("optimize", fp32_bundle, "-o", output, *options)

    voices = tmp_path / "voices"
    voices.mkdir()
    (voices / "broken.wav").write_bytes(b"not audio")
    assert "no usable voice" in message("--voices", voices)
    for name in "a.flac", "copy of a.flac":
        shutil.copyfile(RECORDING, voices / name)
    wave, rate = soundfile.read(RECORDING)
    soundfile.write(voices / "a, quieter.mp3", wave / 2, rate)
    assert "only one usable voice" in message("--voices", voices)
    (tmp_path / "texts.txt").write_text("Hello.\n\n---\nHello.\n", encoding="utf-8")
    assert "too few to hold one out" in message(*inputs, "--texts", tmp_path / "texts.txt")
    for option, value in ("--budget", 0), ("--budget", "nan"), ("--minutes", -1), ("--minutes", "inf"):
        assert f"{option} is" in message(*inputs, option, value)
    assert "would overwrite" in message(*inputs, output=fp32_bundle)
    assert "is not a bundle" in message(*inputs, output=voices)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["texts.txt", "voices"]
