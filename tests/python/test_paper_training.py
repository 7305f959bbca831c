"""The models of the experiments that learn, and their checkpoints."""

from copy import deepcopy
from itertools import count

import pytest
import torch
from torch.testing import assert_close

import ioattn
from ioattn.bench import machine
from ioattn.bench.chart import Chart
from ioattn.bench.results import Results
from ioattn.bench.training import Trainer
from ioattn.cli import report
from ioattn.paper import classifier, path_model, path_training, positions, training
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.model import Layer, Layers, compile_around_attention
from ioattn.paper.tasks import listops, pathfinder
from ioattn.paper.tasks.samples import Samples, Task
from paper_harness import write_reviews

CPU = torch.device("cpu")


def test_standard_attention_and_ioattn_are_one_model_that_ignores_padding(device):
    samples = listops.draw(64, 6, seed=0).cut(64, torch.device(device))
    task = Task("", samples, samples, samples, listops.CLASSES)
    recipe = classifier.Recipe(Layers(2, 2, 16, 16), 64, 6, 1, block=16)
    real = torch.arange(64, device=device) < samples.lengths[:, None]
    noisy = Samples(samples.tokens.where(real, 7), samples.lengths, samples.labels)
    logits = {}
    for kind in "standard", "ioattn", "block-sparse":
        torch.manual_seed(0)
        model = classifier.Classifier(recipe, task, kind).to(device).eval()
        logits[kind] = model(samples)
        assert_close(model(noisy), logits[kind])
    assert_close(logits["ioattn"], logits["standard"])
    assert not torch.allclose(logits["block-sparse"], logits["ioattn"], atol=1e-4)


def test_the_sparse_classifier_adds_only_neighbours_to_the_butterfly():
    layout = classifier.butterfly_and_neighbours(1000, 128, CPU).layout
    assert layout[3].nonzero().flatten().tolist() == [1, 2, 3, 4, 7]
    assert layout.diagonal(1).all()
    assert torch.equal(layout, layout.T)


def test_an_empty_document_has_finite_logits_and_gradients():
    samples = Samples(torch.zeros(2, 8, dtype=torch.uint8), torch.tensor([0, 8]), torch.arange(2))
    recipe = classifier.Recipe(Layers(1, 1, 8, 8), 8, 2, 1, stem=3)
    model = classifier.Classifier(recipe, Task("", samples, samples, samples, "ab"), "ioattn")
    model(samples).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_training_takes_the_easier_sets_in_turn(tmp_path, monkeypatch):
    def filled(value):
        tokens = torch.full((2, 4), value, dtype=torch.uint8)
        return Samples(tokens, torch.tensor([4, 4]), torch.arange(2))

    seen, forward = [], classifier.Classifier.forward

    def watched(model, samples):
        if model.training:
            seen.append(int(samples.tokens.max()))
        return forward(model, samples)

    monkeypatch.setattr(classifier.Classifier, "forward", watched)
    task = Task("", filled(3), filled(4), filled(5), "ab", easier=[filled(1), filled(2)])
    ctx = ExperimentContext(CPU, True, machine.begin_run(CPU, []), tmp_path / "run.json")
    recipe = classifier.Recipe(Layers(1, 1, 8, 8), 4, 2, steps=8)
    classifier.learn(ctx, task, recipe, "ioattn", 0, (Chart("", "", "", "curves"), ""))
    _warm_up, *steps = seen
    assert steps == [1, 1, 2, 3, 3, 3, 3, 3]


@pytest.mark.gpu
def test_a_compiled_layer_is_the_same_and_calls_its_attention_uncompiled():
    def attend(q, k, v):
        assert not torch.compiler.is_compiling()
        return ioattn.attention(q, k, v)

    eager = Layer(Layers(1, 2, 16, 32)).cuda()
    compile_around_attention(compiled := deepcopy(eager))
    x = torch.randn(2, 40, 32, device="cuda", requires_grad=True)
    rotary = positions.along_sequence(40, 16, x.device)
    outputs = [layer(x, attend, rotary) for layer in (compiled, eager)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs))


@pytest.mark.parametrize(
    ("depth", "reach", "span"), [(2, 0, 8), (1, 1, 24), (2, 1, 40), (1, 7, 64)]
)
def test_how_far_a_pixel_sees(depth, reach, span):
    pixels = torch.rand(1, 64, 64, requires_grad=True)
    _, of_pixels = path_model.PixelTransformer(Layers(depth, 1, 8, 8), reach)(pixels)
    numbers = path_model.in_patches(torch.arange(64 * 64).view(1, 64, 64))
    of_pixels[numbers == 28 * 64 + 35].sum().backward()
    side = min(span + path_model.STEM - 1, 64)
    assert pixels.grad.count_nonzero() == side**2


def test_the_discs_control_does_not_know_which_is_at_a_start():
    pictures = pathfinder.draw(pathfinder.PATHFINDER_32, 64, seed=0)
    swapped = pictures._replace(markers=pictures.markers.flip(1))
    assert torch.equal(*map(path_training._marker_places, (pictures, swapped)))


def test_each_pass_has_every_sample_once_in_its_own_order():
    at = training.shuffled(12, 4, seed=0, device=CPU)
    first, second = (torch.cat([at(step) for step in steps]) for steps in (range(3), range(3, 6)))
    assert first.sort().values.tolist() == second.sort().values.tolist() == list(range(12))
    assert not torch.equal(first, second)
    assert not torch.equal(at(0), training.shuffled(12, 4, seed=1, device=CPU)(0))


@pytest.fixture
def documents(cli, tmp_path, monkeypatch):
    """Runs two models for six steps each. Gives the outcome, with its number of steps."""
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(report, "save_plot", lambda *_: None)
    folder, real_step = write_reviews(tmp_path / "reviews"), Trainer.step

    def run(*more, killed_at=None):
        steps = count()

        def step(*arguments):
            if next(steps) == killed_at:
                raise KeyboardInterrupt
            return real_step(*arguments)

        monkeypatch.setattr(Trainer, "step", step)
        flags = "--folder", folder, "--lengths", 8, 64, "--steps", 6, "--output", tmp_path
        done = cli("paper", "documents", "--device", "cpu", *flags, *more)
        done.steps = next(steps)
        return done

    return run


def finished_weights(folder):
    files = sorted(folder.glob("*.checkpoints/*.finished.pt"))
    return [torch.load(file)["model"] for file in files]


def test_an_interrupted_run_goes_on_to_the_same_bits(documents, tmp_path):
    assert documents().steps == 12
    path = tmp_path / "documents-quick.json"
    whole, weights = Results.load(path), finished_weights(tmp_path)
    assert len(weights) == 2
    assert documents(killed_at=4).status == documents(killed_at=3).status == 130
    done = documents()
    assert (done.status, done.steps) == (0, 5)
    assert Results.load(path).charts == whole.charts
    assert_close(finished_weights(tmp_path), weights, rtol=0, atol=0)
    assert Results.load(path.with_suffix(".previous.json")) == whole


def test_no_run_displaces_an_earlier_ones_results(documents, tmp_path):
    for seed in range(4):
        documents("--seed", seed, "--steps", 1)
    for seed, suffix in enumerate([".1", ".2", ".previous", ""]):
        command = Results.load(tmp_path / f"documents-quick{suffix}.json").command
        assert f"--seed {seed}" in command


def test_other_settings_or_data_leave_a_checkpoint_alone(documents, tmp_path):
    documents(killed_at=4)
    assert documents("--seed", 1).steps == 12
    review = tmp_path / "reviews/train/a/0.txt"
    text = review.read_text()
    review.write_text("other")
    assert documents().steps == 12
    review.write_text(text)
    assert documents().steps == 8


def test_a_damaged_checkpoint_is_named_and_kept(documents, tmp_path):
    documents(killed_at=2)
    (file,) = tmp_path.glob("*.checkpoints/*.pt")
    file.write_bytes(content := file.read_bytes()[:1000])
    done = documents()
    assert done.status == 2
    assert f"{file} cannot be resumed" in done.err
    assert file.read_bytes() == content
