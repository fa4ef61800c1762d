"""What we assume of torch's private parts. After an upgrade, a failure here names the assumption that broke."""

import weakref

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(func)
        return func(*args, **(kwargs or {}))


def test_a_fake_tensor_has_a_size_and_a_device_but_takes_no_memory():
    with FakeTensorMode():
        huge = torch.empty(1 << 44, dtype=torch.uint8)
        with unset_fake_temporarily():
            real = torch.ones(1)
    assert (huge.untyped_storage().nbytes(), huge.fake_device.type, huge.constant) == (1 << 44, "cpu", None)
    assert not isinstance(real, FakeTensor)


def test_a_fake_tensor_can_be_made_by_hand_from_a_meta_tensor():
    with FakeTensorMode() as mode, Seen() as seen:
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided((2, 3), (1, 2), device="meta")
        assert seen.operators == []
        made = FakeTensor(mode, meta, torch.device("cpu"))
        assert (made.stride(), (made + 1).shape) == ((1, 2), (2, 3))


def test_a_storage_is_known_by_its_cdata_and_dies_with_its_last_view():
    with FakeTensorMode():
        tensor, other = torch.empty(8), torch.empty(8)
        view = tensor[2:]
    assert view.untyped_storage()._cdata == tensor.untyped_storage()._cdata != other.untyped_storage()._cdata
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    assert storage() is not None
    del view
    assert storage() is None


def test_a_dispatch_mode_sees_attention_as_one_operator_each_way():
    heads = torch.randn(1, 2, 4, 8, requires_grad=True)
    with Seen() as seen:
        mask = torch.ones(1, 1, 1, 4, dtype=torch.bool)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, mask).sum().backward()
    assert aten._scaled_dot_product_flash_attention_for_cpu.default in seen.operators
    assert aten._scaled_dot_product_flash_attention_for_cpu_backward.default in seen.operators


def test_reading_a_value_is_the_operator_local_scalar_dense():
    value = torch.ones(())
    with Seen() as seen:
        value.item()
    assert seen.operators == [aten._local_scalar_dense.default]


def test_a_schema_says_whether_an_operator_writes():
    assert (aten.add_.Tensor._schema.is_mutable, aten.add.Tensor._schema.is_mutable) == (True, False)
    assert torch.Tag.inplace_view in aten.transpose_.default.tags


def test_a_flop_formula_takes_the_operators_arguments():
    left, right = torch.empty(2, 3), torch.empty(3, 5)
    assert flop_registry[aten.mm](left, right, out_val=left @ right) == 2 * 2 * 3 * 5


def test_pytrees_keep_none_as_a_leaf():
    tree = ((torch.zeros(()), None), {"scale": 2})
    leaves, structure = tree_flatten(tree)
    assert leaves[1:] == tree_leaves(tree)[1:] == [None, 2]
    assert tree_unflatten("abc", structure) == (("a", "b"), {"scale": "c"})
    assert tree_map_only(torch.Tensor, lambda _: "moved", tree) == (("moved", None), {"scale": 2})


def test_disable_dynamo_keeps_a_function_out_of_the_compiler():
    @torch._disable_dynamo
    def hidden():
        return torch.compiler.is_compiling()

    def outer(values):
        return values + 1, torch.compiler.is_compiling(), hidden()

    assert torch.compile(outer, backend="eager")(torch.ones(1))[1:] == (True, False)


def test_the_compiler_has_the_settings_that_we_change():
    from torch.fx.experimental import _config as shapes

    assert 0 < torch._dynamo.config.recompile_limit <= torch._dynamo.config.accumulated_recompile_limit
    assert isinstance(shapes.use_duck_shape, bool)


def test_a_write_through_data_is_no_change_to_autograd():
    slot, inputs = torch.zeros(2), torch.ones(2, requires_grad=True)
    loss = (torch.nn.Parameter(slot.data, requires_grad=False) * inputs).sum()
    slot.fill_(3)
    loss.backward()
    assert inputs.grad.tolist() == [3, 3]


def test_layers_make_their_weights_with_empty():
    """A skeleton counts on it to compute its buffers without allocating its matrices."""
    for build in (torch.nn.Linear, torch.nn.Embedding):
        with Seen() as seen:
            build(2, 3)
        assert seen.operators[0] is aten.empty.memory_format


def test_functional_adamw_takes_the_count_of_earlier_steps():
    from torch.optim.adamw import adamw

    values, gradient = torch.nn.Parameter(torch.ones(3)), torch.tensor([1.0, -2.0, 3.0])
    ours, values.grad = values.detach().clone(), gradient
    torch.optim.AdamW([values], lr=0.1, weight_decay=0.5).step()
    options = {"beta1": 0.9, "beta2": 0.999, "lr": 0.1, "weight_decay": 0.5, "eps": 1e-8}
    state = [torch.zeros(3)], [torch.zeros(3)], [], [torch.zeros(())]
    adamw([ours], [gradient], *state, fused=True, amsgrad=False, maximize=False, **options)
    torch.testing.assert_close(ours, values.detach())
