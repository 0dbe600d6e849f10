"""The CUDA back end, on a real or a simulated device. PyTorch's tensors stay on the host here."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import fuse8
from fuse8 import _dlpack
from fuse8._commands.context import Cache, Room, choose_sizes
from fuse8.torch import Layer, _executable, _program

LINEAR = """
const drop = 0.0
dim rows <= 16
layer projection(x: f32[rows, 32]) -> y {
  param w: f32[16, 32]
  y = dropout(linear(x, w), drop)
}"""
NON_BLOCKING = 1


class Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.create("cuDevicePrimaryCtxRetain", 0))

    def call(self, name: str, *arguments: int) -> None:
        assert getattr(self._library, name)(*map(ctypes.c_size_t, arguments)) == 0, name

    def create(self, name: str, *arguments: int) -> int:
        created = ctypes.c_size_t()
        self.call(name, ctypes.addressof(created), *arguments)
        return created.value


class DeviceArray:
    """As an array of a GPU library."""

    def __init__(self, driver: Driver, values: Any, gpu: int = 0) -> None:
        self._driver, self._host, self._gpu = driver, values.copy(), gpu
        self._address = driver.create("cuMemAlloc_v2", values.nbytes)
        self._copy("cuMemcpyHtoDAsync_v2", self._address, self._host.ctypes.data)

    def _copy(self, function: str, to: int, source: int) -> None:
        self._driver.call(function, to, source, self._host.nbytes, 0)
        self._driver.call("cuStreamSynchronize", 0)

    def read(self) -> Any:
        self._copy("cuMemcpyDtoHAsync_v2", self._host.ctypes.data, self._address)
        return self._host

    def __dlpack__(self) -> object:
        capsule = self._host.__dlpack__()
        tensor, _ = _dlpack.look_into(capsule)
        tensor.data, (tensor.device_type, tensor.device_id) = self._address, self.__dlpack_device__()
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self._gpu


def is_simulated() -> bool:
    try:
        return hasattr(ctypes.CDLL("libcuda.so.1"), "fuse8_sim_count")
    except OSError:
        return False


@pytest.fixture(scope="module")
def driver() -> Driver:
    try:
        fuse8.describe_gpu()
    except (fuse8.DeviceError, fuse8.UnsupportedError) as problem:  # no GPU, or no driver
        if is_simulated():
            raise
        pytest.skip(str(problem))
    return Driver()


def test_device_arrays_are_used_in_place_on_changing_streams(driver: Driver) -> None:
    random = np.random.default_rng(0)
    x, w, dy = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((5, 32), (16, 32), (5, 16)))
    y, dw = DeviceArray(driver, 0 * dy), DeviceArray(driver, 0 * w)
    plan = fuse8.compile_text(LINEAR, mode="train", target="cuda", recipe="none")
    instance = fuse8.Instance(
        plan, {"w": DeviceArray(driver, w)}, cuda_stream=driver.create("cuStreamCreate", NON_BLOCKING)
    )
    instance.forward({"x": DeviceArray(driver, x), "y": y})
    instance.set_stream(driver.create("cuStreamCreate", NON_BLOCKING))
    instance.backward({"y.grad": DeviceArray(driver, dy), "w.grad": dw})
    instance.wait()
    assert np.array_equal(y.read(), x @ w.T) and np.array_equal(dw.read(), dy.T @ x)
    assert np.array_equal(instance["x.grad"].numpy(), dy @ w)
    with pytest.raises(fuse8.TensorError, match="on a GPU"):
        instance["y"].numpy()
    with pytest.raises(fuse8.TensorError, match="on GPU 1, and the instance on GPU 0"):
        instance.bind({"x": DeviceArray(driver, x, gpu=1)})


@pytest.fixture
def on_simulated_device(driver: Driver, monkeypatch: pytest.MonkeyPatch) -> Callable[[], None]:
    """The host can address the simulated device's memory, so tensors of the CPU can lie there."""
    if not is_simulated():
        pytest.skip("test_torch_cuda.py has these for a real GPU")

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        memory = (ctypes.c_char * tensor.nbytes).from_address(driver.create("cuMemAlloc_v2", tensor.nbytes + 1))
        return (
            torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor) if tensor.nbytes else tensor
        )

    def run(
        self: Any, function: Any, stage: int, caller: Any, dims: Any, operands: Any, state: Any, *saved: Any
    ) -> None:
        on_device = state if state is None else moved(state)
        on_host(self, function, stage, caller, dims, operands, on_device, *saved)
        driver.call("cuStreamSynchronize", self._call.cuda_stream)
        if state is not None:
            state.copy_(on_device)

    def switch() -> None:
        monkeypatch.setattr(_program, "_target_of", lambda _: fuse8.describe_gpu().target)
        monkeypatch.setattr(_executable, "_stream_of", lambda _: driver.create("cuStreamCreate", NON_BLOCKING))
        monkeypatch.setattr(_executable, "_as_plan_reads", lambda tensor, dtype: moved(tensor.to(dtype)))
        monkeypatch.setattr(_executable, "_workspace", lambda size, _: moved(empty(size, dtype=torch.uint8)))
        monkeypatch.setattr(_executable.Executable, "_run", run)
        monkeypatch.setattr(torch, "empty", lambda *shape, **keywords: moved(empty(*shape, **keywords)))

    empty, on_host = torch.empty, _executable.Executable._run
    return switch


@pytest.mark.parametrize("recipe", ["none", "delayed", "tensorwise"])
def test_a_layer_on_a_cuda_plan_agrees_with_the_cpu(recipe: str, on_simulated_device: Callable[[], None]) -> None:
    """Powers of two, so that every cast and sum is exact on both. The second backward has a far smaller amax."""

    def draw(*shape: int) -> torch.Tensor:
        return 2.0 ** torch.randint(3, shape)

    def run() -> tuple[str, list[Any]]:
        torch.manual_seed(0)
        w, a, b = (draw(rows, 32).requires_grad_() for rows in (16, 3, 7))
        module = Layer(LINEAR, {"w": w}, recipe=recipe, defines={"drop": 0.5})
        results = [module(a), module(b), module.eval()(a)]
        y, leaves = torch.cat(results), (a, b, *module.parameters())
        gradients = [torch.autograd.grad(y, leaves, draw(13, 16) / by, retain_graph=True) for by in (1, 2**40)]
        module.wait()
        return module.plan.info.target, [results, gradients, module.fp8_state()]

    _, expected = run()
    on_simulated_device()
    target, found = run()
    assert target.startswith("sm_")
    torch.testing.assert_close(found, expected, atol=0, rtol=1e-5)


EXPERTS = """
layer experts(x: f32[8, 16], counts: i32[2]) -> y {
  param w: bf16[2, 16, 16]
  y = grouped_linear(cast(x, bf16), w, counts)
}"""


@pytest.mark.usefixtures("driver")
def test_an_instance_says_what_runs_in_place_of_a_library() -> None:
    plan = fuse8.compile_text(EXPERTS, target="cuda", recipe="none")
    if plan.info.target not in ("sm_90", "sm_100"):
        pytest.skip("this GPU has no grouped GEMM")
    weights = {"w": np.ones((2, 16, 16), np.float32)}
    instance = fuse8.Instance(plan, weights, disable="all")
    assert instance.choices() == []
    instance.forward({"x": np.ones((8, 16), np.float32), "counts": np.array([3, 5], np.int32)})
    (choice,) = instance.choices()
    assert (choice.stage, choice.ops, choice.library) == ("forward", "grouped_linear", "cublaslt_grouped")
    assert (choice.outcome, choice.running) == (fuse8.Outcome.DISABLED, "grouped")
    with pytest.raises(fuse8.OptionError, match="did you mean 'cudnn'"):
        fuse8.Instance(plan, weights, disable="cudn")


def test_deterministic_algorithms_switch_cudnn_off(
    on_simulated_device: Callable[[], None], monkeypatch: pytest.MonkeyPatch
) -> None:
    if fuse8.describe_gpu().target not in ("sm_90", "sm_100"):
        pytest.skip("cuDNN gets no work on this chip")
    on_simulated_device()
    monkeypatch.delenv("FUSE8_DISABLE", raising=False)
    spec = "layer f(x: bf16[64, 16]) -> y {\n  param v: bf16[64, 16]\n  y = attention(x, x, v, heads = 1)\n}"
    for deterministic in (False, True):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda answer=deterministic: answer)
        module = Layer(spec, recipe="none")
        module(torch.ones(64, 16, dtype=torch.bfloat16))
        assert module._caller.last
        [choice] = [each for each in module._caller.last.executable.instance.choices() if each.stage == "forward"]
        assert (choice.outcome == fuse8.Outcome.DISABLED) == deterministic


@pytest.mark.usefixtures("driver")
def test_the_cache_takes_most_of_the_gpus_free_memory(folder: Path) -> None:
    plan = fuse8.compile(folder, mode="serve", target="cuda")
    sizes = choose_sizes(Cache.of(plan), Room.of(plan), {}, context_limit=4096, sequences=2**40)
    token = 2 * 32 * 4  # keys and values of one layer, in f32
    assert sizes["max_length"] == 4096
    assert 0.6 < sizes["cache_tokens"] * token / fuse8.free_gpu_memory() <= 0.8


@pytest.mark.usefixtures("driver")
def test_an_evaluation_agrees_with_the_cpu(folder: Path) -> None:
    pytest.importorskip("tokenizers")  # which a bundle may be run without
    (text := folder.with_name("text.txt")).write_text("the cat sat on a mat and the dog ran under a tree")
    on_cpu, on_gpu = (
        fuse8.evaluate(folder, text, recipes=["rowwise,weights-only"], window=8, target=target)
        for target in ("cpu", "cuda")
    )
    for ours, theirs in zip((on_gpu.reference, *on_gpu.rows), (on_cpu.reference, *on_cpu.rows), strict=True):
        assert ours.perplexity and theirs.perplexity and ours.weight_bytes == theirs.weight_bytes
        assert ours.perplexity.value == pytest.approx(theirs.perplexity.value, rel=1e-2)
