"""Plans, instances and tapes, and the lifetimes of their memory."""

import copy
import gc
import itertools
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from numpy.typing import NDArray

import fuse8
from fuse8 import _library

LINEAR = """
dim rows <= 16
layer linear_layer(x: f32[rows, 32]) -> y {
  param w: f32[8, 32]
  y = linear(x, w)
}"""
TINY = {"hidden": 32, "depth": 1, "heads": 2, "batch": 2, "seq": 16, "drop": 0.1}


def normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def linear_instance(mode: str = "train") -> fuse8.Instance:
    return fuse8.Instance(fuse8.compile_text(LINEAR, mode=mode, target="cpu", recipe="none"), {"w": normal(8, 32)})


def test_a_step_reads_and_writes_the_callers_arrays() -> None:
    instance, x, dy, y = linear_instance(), normal(5, 32), normal(5, 8), np.zeros((16, 8), np.float32)
    instance.bind({"x": x, "y.grad": dy, "y": y})
    x *= 2
    assert instance.shape("y") == (5, 8)
    instance.step()
    assert instance.wait() == 0
    np.testing.assert_allclose(y[:5], x @ normal(8, 32).T, atol=1e-4)
    assert instance["y"].shape == (5, 8) and np.shares_memory(instance["y"].numpy(), y)
    instance.step(accumulate=True)
    np.testing.assert_allclose(instance["w.grad"].numpy(), 2 * dy.T @ x, atol=1e-4)


def test_tapes_hold_their_inputs_and_a_reused_one_starts_empty() -> None:
    instance = linear_instance()
    tapes = [instance.new_tape() for _ in range(3)]
    for rows, tape in enumerate(tapes, 1):
        instance.forward({"x": normal(rows, 32)}, tape=tape)
    for rows in (1, 2):
        instance.backward({"y.grad": normal(rows, 8)}, tape=tapes[rows - 1])
        np.testing.assert_allclose(instance["w.grad"].numpy(), normal(rows, 8).T @ normal(rows, 32), atol=1e-5)
    del tapes, tape
    with pytest.raises(fuse8.OrderError, match="forward of its own"):
        instance.backward({"y.grad": normal(3, 8)}, tape=instance.new_tape())
    with pytest.raises(fuse8.ArgumentError, match="another instance"):
        instance.forward(tape=linear_instance().new_tape())


def test_replaced_weights_are_seen() -> None:
    instance = linear_instance("infer")
    instance.forward({"x": normal(2, 32)})
    before = instance["y"].copy()
    instance.weights.update({"w": -normal(8, 32)})
    instance.forward()
    assert np.array_equal(instance["y"].numpy(), -before.numpy())


def test_plans_describe_themselves_and_are_stored(tmp_path: Path) -> None:
    passes = []
    plan = fuse8.compile_text(
        LINEAR, target="cpu", defines={"rows": 4}, dump_after="all", dump=lambda name, _: passes.append(name)
    )
    assert "fuse" in passes
    assert plan.dims == {"rows": 4} and plan.info.flops == 2 * 4 * 32 * 8
    assert (plan.tensors["x"].role, plan.tensors["x"].varies) == (fuse8.Role.INPUT, (True, False))
    assert "rowwise" in plan.explain() and plan.explain_json()["recipe"] == "rowwise"
    plan.save(tmp_path / "plan")
    assert bytes(fuse8.Plan.load(tmp_path / "plan")) == bytes(pickle.loads(pickle.dumps(plan))) == bytes(plan)
    assert fuse8.Plan.from_bytes(bytearray(bytes(plan))).info == plan.info


def test_errors_are_exceptions(tmp_path: Path) -> None:
    with pytest.raises(fuse8.SpecError, match=r"bad\.f8:5:.*linaer"):
        fuse8.compile_text(LINEAR.replace("= linear", "= linaer"), "bad.f8")
    with pytest.raises(fuse8.OptionError, match="rowwise"):
        fuse8.compile_text(LINEAR, recipe="rowwize")
    with pytest.raises(fuse8.OptionError, match="margin is out of range"):
        fuse8.compile_text(LINEAR, margin=2**32)
    with pytest.raises(TypeError, match="recipie"):
        fuse8.compile_text(LINEAR, recipie="none")
    with pytest.raises(fuse8.ArgumentError, match="NUL"):
        fuse8.compile_text(LINEAR + "\0")
    with pytest.raises(OSError, match="absent"):
        fuse8.load_tensors(tmp_path / "absent")
    with pytest.raises(fuse8.FormatError):
        fuse8.Plan.from_bytes(b"not a plan")
    with pytest.raises(fuse8.TensorError, match=r"'x' is f64\[2, 32\]"):
        linear_instance().bind({"x": np.zeros((2, 32))})
    with pytest.raises(fuse8.TensorError, match="'y' is read-only"):
        linear_instance().bind({"y": np.frombuffer(bytes(32), np.float32).reshape(1, 8)})
    with pytest.raises(fuse8.OrderError, match="'x' is not bound"):
        linear_instance().shape("y")


MISTAKES: dict[str, Callable[[Any], object]] = {
    "comes from fuse8.compile": lambda _: fuse8.Plan("model.f8plan"),  # type: ignore[arg-type]
    "plan must be a fuse8.Plan, not Instance": lambda instance: fuse8.Audit(instance, {}, {}),
    "plan must be a fuse8.Plan, not Weights": lambda instance: fuse8.Instance(instance.weights, instance.plan),
    "must be a fuse8.Communicator": lambda instance: fuse8.Instance(instance.plan, {}, communicator=instance),
    "tensors must be a dict, not ndarray": lambda instance: instance.forward(normal(2, 32)),
    "tensors must be a dict, not Weights": lambda instance: fuse8.save_tensors(instance.weights, "absent/file"),
    "must be a string, not int": lambda instance: instance[0],
    "f8_optimize: argument": lambda instance: instance.optimize(None),
    "takes a path": lambda _: fuse8.compile_text(Path("m.f8")),  # type: ignore[arg-type]
    "recipe must be a string": lambda instance: fuse8.compile_text(LINEAR, recipe=instance),
    "margin must be an integer": lambda instance: fuse8.compile_text(LINEAR, margin=instance),
    "defines must be a dict": lambda instance: fuse8.compile_text(LINEAR, defines=instance),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_an_argument_of_the_wrong_type_is_named(message: str) -> None:
    with pytest.raises(TypeError, match=message):
        MISTAKES[message](linear_instance())


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_handles_die_before_their_parents(monkeypatch: pytest.MonkeyPatch, in_a_cycle: bool) -> None:
    plan_bytes = bytes(fuse8.compile_text(LINEAR, mode="train", target="cpu"))
    destroyed: list[str] = []
    destroy = _library._destroy

    def record(function: Any, *rest: Any) -> None:
        destroyed.append(function.__name__.split("_")[1])
        destroy(function, *rest)

    monkeypatch.setattr(_library, "_destroy", record)
    for order in itertools.permutations(range(4)):
        plan, weights = fuse8.Plan.from_bytes(plan_bytes), fuse8.Weights({"w": normal(8, 32)})
        instance = fuse8.Instance(plan, weights)
        everything = [plan, weights, instance, instance.new_tape()]
        held: list[object] = [everything[at] for at in order]
        held += [held] if in_a_cycle else []
        del plan, weights, instance, everything
        assert not destroyed
        del held
        gc.collect(1)
        assert sorted(destroyed) == ["instance", "plan", "tape", "tensors", "weights"]
        assert [kind for kind in destroyed if kind != "plan"] == ["tape", "instance", "weights", "tensors"]
        assert destroyed.index("plan") > destroyed.index("instance")
        destroyed.clear()


def test_closing_leaves_views_and_instances_valid() -> None:
    with linear_instance() as instance:
        instance.plan.close()
        instance.forward({"x": normal(16, 32)})
        view = instance["y"].numpy()
    with pytest.raises(fuse8.ArgumentError, match="closed"):
        instance.forward()
    del instance
    gc.collect()
    np.testing.assert_allclose(view, normal(16, 32) @ normal(8, 32).T, atol=1e-4)


def test_a_closed_instance_is_freed_with_its_last_tape() -> None:
    instance = linear_instance()
    tape, handle = instance.new_tape(), weakref.ref(instance._handle)
    instance.close()
    with pytest.raises(fuse8.ArgumentError, match="closed"):
        instance.forward(tape=tape)
    del tape
    gc.collect()
    assert handle() is None


def test_the_weights_of_an_instance_cannot_be_exchanged() -> None:
    with pytest.raises(AttributeError):
        linear_instance().weights = fuse8.Weights({"w": normal(8, 32)})  # type: ignore[misc]


def test_memory_that_pytorch_has_moved_is_not_used() -> None:
    instance, x, w = linear_instance(), torch.ones(2, 32), torch.ones(8, 32)
    instance.weights.update({"w": w})
    instance.forward({"x": x, "y.grad": normal(2, 8)})
    x.resize_(16, 32)
    with pytest.raises(fuse8.TensorError, match="moved 'x'"):
        instance.forward()
    with pytest.raises(fuse8.TensorError, match="moved 'x'"):
        instance.backward({"x": torch.ones(2, 32)})
    w.share_memory_()
    with pytest.raises(fuse8.TensorError, match="moved 'w'"):
        instance.step({"x": torch.ones(2, 32)})
    instance.weights.update({"w": w})
    instance.step()
    assert (instance["y"].numpy() == 32).all()


def test_threads_take_turns_at_one_instance() -> None:
    instance = linear_instance("infer")

    def run(rows: int) -> None:
        y = np.zeros((rows, 8), np.float32)
        instance.forward({"x": normal(rows, 32), "y": y})
        np.testing.assert_allclose(y, normal(rows, 32) @ normal(8, 32).T, atol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [*range(1, 17)] * 4))


def test_training_lowers_the_loss_and_resumes_bit_for_bit(tmp_path: Path) -> None:
    plan = fuse8.compile(fuse8.bundled_spec("tiny-lm.f8"), mode="train", target="cpu", optimizer="adamw", defines=TINY)
    batch = plan.random_inputs()

    def train(instance: fuse8.Instance, steps: int) -> fuse8.Progress:
        for _ in range(steps):
            instance.train_step(batch, learning_rate=1e-2, settings=fuse8.AdamW(max_gradient_norm=1))
        return instance.progress()

    unbroken, resumed = (fuse8.Instance(plan, plan.initial_params(seed)) for seed in (0, 1))
    first = train(unbroken, 1)
    fuse8.save_tensors(unbroken.checkpoint(), tmp_path / "checkpoint")
    resumed.load_checkpoint(fuse8.load_tensors(tmp_path / "checkpoint"))
    damaged = fuse8.load_tensors(tmp_path / "checkpoint")
    damaged["table"].numpy()[0] += 1
    fuse8.save_tensors(damaged, tmp_path / "bad")
    with pytest.raises(fuse8.FormatError, match="bad: the checkpoint is damaged: 'table'"):
        fuse8.load_tensors(tmp_path / "bad")
    last = train(unbroken, 19)
    assert train(resumed, 19) == last
    assert (last.applied, last.verdict) == (20, fuse8.Verdict.APPLIED) and last.loss < first.loss / 2
    assert np.array_equal(resumed.gather("table").numpy(), unbroken.gather("table").numpy())
    with pytest.raises(fuse8.DataError, match="256"):
        unbroken.evaluate({"input_ids": np.full((2, 16), 256, np.int32)})


@pytest.mark.parametrize("flushes_subnormals", [False, True])
def test_a_beta_of_zero_is_not_the_default(flushes_subnormals: bool) -> None:
    """Without momentum, opposite gradients take a param there and back."""
    plan = fuse8.compile_text(LINEAR, mode="train", target="cpu", recipe="none", optimizer="adamw")
    instance, settings = fuse8.Instance(plan, {"w": normal(8, 32)}), fuse8.AdamW(beta1=0)
    torch.set_flush_denormal(flushes_subnormals)
    try:
        for x in (normal(2, 32), -normal(2, 32)):
            instance.train_step({"x": x, "y.grad": normal(2, 8)}, learning_rate=0.1, settings=settings)
    finally:
        torch.set_flush_denormal(False)
    np.testing.assert_allclose(instance.gather("w").numpy(), normal(8, 32), atol=1e-5)


def test_folders_are_exported_and_quantized(folder: Path, tmp_path: Path) -> None:
    assert "const hidden = 32" in fuse8.import_spec(folder)
    fuse8.export(folder, {"model.norm.weight": normal(32)}, tmp_path / "tuned")
    assert np.array_equal(fuse8.load_tensors(tmp_path / "tuned")["model.norm.weight"].numpy(), normal(32))
    with pytest.raises(fuse8.OptionError, match="shard_bytes is out of range"):
        fuse8.quantize(folder, tmp_path / "fp8", shard_bytes=2**64 + 1)
    fuse8.quantize(folder, tmp_path / "fp8")
    assert fuse8.load_tensors(tmp_path / "fp8")["model.layers.0.mlp.up_proj.weight"].dtype == "e4m3"
    cast = fuse8.LanguageModel(folder, target="cpu", recipe="rowwise").logits([5, 6])
    assert np.array_equal(cast, fuse8.LanguageModel(tmp_path / "fp8", target="cpu").logits([5, 6]))


def test_a_loop_of_ones_own_is_checked_as_the_command_is(folder: Path, tmp_path: Path) -> None:
    plan = fuse8.compile(folder, mode="train", target="cpu", optimizer="adamw", defines={"theta": 5})
    weights, name = fuse8.load_tensors(folder), "model.norm.weight"
    with pytest.raises(fuse8.UnsupportedError, match="by -D"):
        fuse8.export(folder, {name: fuse8.Instance(plan, weights).gather(name)}, tmp_path / "out")
    weights[name].numpy()[3] = np.nan
    with pytest.raises(fuse8.DataError, match="holds nan at element 3"):
        fuse8.Instance(plan, weights)


def test_a_folder_infers_as_it_is_stored(folder: Path, tmp_path: Path) -> None:
    wide = fuse8.LanguageModel(folder, target="cpu")
    assert wide.instance.plan.info.precision == "f32, with nothing quantized"
    fuse8.quantize(folder, tmp_path / "fp8", weights_only=True)
    stored = fuse8.LanguageModel(tmp_path / "fp8", target="cpu")
    assert stored.instance.plan.info.precision.startswith("FP8 weights only (rowwise, as stored) in 7 of 8")
    asked = fuse8.LanguageModel(folder, target="cpu", weights_only=True)
    assert np.array_equal(stored.logits([5, 6]), asked.logits([5, 6]))
    assert "8 of 8" in fuse8.compile(folder, target="cpu", recipe="mxfp8", quantize_head=True).info.precision
    restored = fuse8.LanguageModel(tmp_path / "fp8", target="cpu", weights=fuse8.load_tensors(folder))
    assert np.array_equal(restored.logits([5, 6]), wide.logits([5, 6]))


def test_the_quantization_config_of_the_weights_decides(folder: Path, tmp_path: Path) -> None:
    alone, both = tmp_path / "alone", tmp_path / "both"
    fuse8.quantize(folder, alone, weights_only=True)
    fuse8.quantize(folder, both)
    for model, source in ((folder, alone), (both, alone), (alone, both)):
        own, weights = fuse8.compile(source, target="cpu").info.precision, fuse8.load_tensors(source)
        assert ("weights only" in own) == (source == alone)
        for given in (weights, {**weights}, copy.deepcopy(weights)):
            assert fuse8.compile(model, target="cpu", weights=given).info.precision == own
        assert fuse8.LanguageModel(model, target="cpu", weights=weights).instance.plan.info.precision == own


def test_weights_are_replaced_between_the_steps_of_other_threads() -> None:
    spec = "layer m(x: f32[64, 512]) -> y {\n  param w: f32[512, 512]\n  y = linear(linear(x, w), w)\n}"
    plan, x = fuse8.compile_text(spec, target="cpu", recipe="none"), np.ones((64, 512), np.float32)
    weights = fuse8.Weights({"w": np.ones((512, 512), np.float32)})

    def run(instance: fuse8.Instance) -> set[float]:
        seen = set()
        for _ in range(30):
            instance.forward({"x": x})
            y = instance["y"].numpy() / 512**2
            assert y.min() == y.max()
            seen.add(float(y.max()))
        return seen

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run, fuse8.Instance(plan, weights, threads=1)) for _ in range(2)]
        for value in itertools.takewhile(lambda _: not all(each.done() for each in runs), itertools.cycle((2, 1))):
            weights.update({"w": np.full((512, 512), value, np.float32)})
    assert all(each.result() <= {1, 4} for each in runs)


def test_replacing_a_frozen_weight_keeps_what_was_trained() -> None:
    spec = "layer m(x: f32[4]) -> y {\n  param a: f32[4]\n  param b: f32[4]\n  y = x * a * b\n}"
    plan, ones = fuse8.compile_text(spec, target="cpu", mode="train", optimizer="adamw", freeze="b"), np.ones(4, "f")
    instance = fuse8.Instance(plan, {"a": ones, "b": ones})
    instance.train_step({"x": ones, "y.grad": ones}, learning_rate=0.5)
    instance.weights.update({"b": 6 * ones})
    instance.evaluate()
    np.testing.assert_allclose(instance["y"].numpy(), 3, rtol=1e-5)


def test_an_update_that_would_lose_training_is_refused(folder: Path) -> None:
    plan = fuse8.compile(folder, target="cpu", mode="train", optimizer="adamw", defines={"batch": 1, "seq": 4})
    instance, gain = fuse8.Instance(plan, fuse8.load_tensors(folder)), np.ones(32, "f")
    instance.weights.update({"model.norm.weight": gain})
    with pytest.raises(fuse8.TensorError, match=r"model\.nrom\.weight"):
        instance.weights.update({"model.nrom.weight": gain})
    instance.train_step(plan.random_inputs(), learning_rate=0.1)
    trained = {info.name: instance.gather(info.name) for info in plan.with_role(fuse8.Role.PARAM)}
    with pytest.raises(fuse8.TensorError, match="lose its training"):
        instance.weights.update({"model.norm.weight": gain})
    instance.weights.update(trained | {"model.norm.weight": gain})
    instance.evaluate()
    assert np.array_equal(instance.gather("lm_head.weight").numpy(), trained["lm_head.weight"].numpy())
    assert np.array_equal(instance.gather("model.norm.weight").numpy(), gain)


FORKED = """
import os, signal, fuse8
plan = fuse8.compile(fuse8.bundled_spec("mlp.f8"), target="cpu", defines={"dtype": "f32", "hidden": 64, "tokens": 64})
instance = fuse8.Instance(plan, plan.initial_params(), threads=2)
instance.forward(plan.random_inputs())
first = instance["y"].numpy().copy()
if not os.fork():
    signal.alarm(20)
    instance["y"].numpy()[:] = 0
    instance.forward()
    os._exit(int((instance["y"].numpy() != first).any()))
assert os.wait()[1] == 0
"""


def test_a_forked_child_goes_on_with_its_parents_instance() -> None:
    subprocess.run([sys.executable, "-c", FORKED], check=True)


ONE_RUNTIME = """
import fuse8, torch
torch.set_num_threads(3)
print(fuse8._library.library().f8_cpu_threads())
"""


def test_the_library_shares_pytorchs_openmp_even_if_imported_first() -> None:
    assert subprocess.check_output([sys.executable, "-c", ONE_RUNTIME], text=True) == "3\n"


TWO_RANKS = """
import fuse8, numpy
ranks = fuse8.Communicator()
results = []
for tp in (1, 2):
    plan = fuse8.compile(fuse8.bundled_spec("mlp.f8"), target="cpu", recipe="none", tp=tp,
                         defines={"dtype": "f32", "hidden": 64, "tokens": 4})
    instance = fuse8.Instance(plan, plan.initial_params(), communicator=ranks if tp > 1 else None)
    instance.forward(plan.random_inputs())
    results.append(instance["y"].numpy())
numpy.testing.assert_allclose(*results, atol=1e-5)
assert instance.agree(ranks.rank) == 1

# Backward must wait for a result whose buffer is also its gradient.
gradients = []
for tp in (1, 2):
    plan = fuse8.compile(fuse8.bundled_spec("mlp.f8"), mode="train", target="cpu", recipe="none", tp=tp,
                         sequence_parallel=tp > 1, defines={"dtype": "f32", "hidden": 64, "tokens": 256})
    instance = fuse8.Instance(plan, plan.initial_params(), communicator=ranks if tp > 1 else None)
    y = numpy.zeros((256, 64), numpy.float32)
    instance.step({"x": plan.random_inputs()["x"], "y": y, "y.grad": y})
    gradients.append(instance["x.grad"].numpy())
numpy.testing.assert_allclose(*gradients, atol=1e-4)
"""


def test_two_ranks_agree_with_one_and_exit_cleanly() -> None:
    environment = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = ["mpirun", "--oversubscribe", "-n", "2", sys.executable, "-c", TWO_RANKS]
    subprocess.run(command, env=environment, check=True)


def test_a_part_of_the_fp8_state_is_reported() -> None:
    plan = fuse8.compile_text(LINEAR, mode="train", target="cpu", recipe="delayed")
    instance = fuse8.Instance(plan, {"w": normal(8, 32)})
    state = instance.fp8_state()
    del state["w.fp8.input.amax_history"]
    with pytest.warns(UserWarning, match="lacks 1 of the model's amax histories, such as 'w.fp8.input.amax_history'"):
        instance.load_fp8_state(state)
